"""`nestc train`, end to end. Each rank takes seconds to start, so each test checks much."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nestc_runtime.checkpoints.manifest import read_manifest
from nestc_runtime.checkpoints.series import Series

ROWS = [f"{row % 20},{row % 3} {row % 7},{row % 2}\n" for row in range(129)]
MODULE = """\
import os, pathlib, torch

class Head(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        print("hello from the module")
        pathlib.Path(f"{os.getpid()}.pids").write_text(f"{os.getpid()} {os.getppid()}")
"""


def write_data(name, rows=ROWS, header="user,seen,click"):
    Path(name).write_text(header + "\n" + "".join(rows))


@pytest.fixture
def with_module(program):
    """A program in a folder of its own, beside a module that has the pipeline's name."""
    Path("model").mkdir()
    Path("model/tiny.py").write_text(MODULE)
    text = program.read_text().replace("linear(", 'module("tiny:Head", ')
    Path("model/tiny.nest").write_text(text.replace(", 1)", ", out = 1)"))
    return "model/tiny.nest"


@pytest.mark.slow
def test_generated_data_is_learned_and_a_module_prints_to_standard_error(nestc, with_module):
    result = nestc(f"train {with_module} --json")
    assert (result.status, result.json["steps"], result.json["samples"]) == (0, 100, 6400)
    assert result.json["metrics"]["auc"] > 0.8
    assert result.json["loss"] < 0.6
    assert "generated data" in result.err
    assert "hello from the module" in result.err
    assert "samples/s" in result.err


@pytest.mark.slow
def test_one_rank_agrees_with_two_that_the_user_started(nestc_here):
    write_data("data.csv")
    line = "train tiny.nest --data data.csv --eval data.csv --epochs 2 --shuffle --seed 3 --json"
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "nestc", *line.split()],
            env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    alone = nestc_here(line).json
    first, second = (rank.communicate()[0] for rank in ranks)
    assert ([rank.returncode for rank in ranks], second) == ([0, 0], b"")
    both = json.loads(first)
    assert (alone["steps"], alone["samples"]) == (both["steps"], both["samples"]) == (6, 258)
    assert both["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert both["metrics"] == pytest.approx(alone["metrics"], abs=1e-3)


@pytest.mark.slow
def test_a_missing_column_of_eval_stops_two_ranks_before_they_train(nestc):
    write_data("data.csv")
    write_data("test.csv", header="user,seen,clicks")
    result = nestc("train tiny.nest --ranks 2 --data data.csv --eval test.csv")
    assert (result.status, result.out) == (1, "")
    assert result.err == (
        "error: test.csv:1: there is no column `click`; the nearest is `clicks`, "
        'which the input reads if it has `column = "clicks"`\n'
    )


@pytest.mark.slow
def test_an_id_out_of_range_on_one_of_two_ranks(nestc):
    write_data("data.csv", [*ROWS[:127], "77,1,0\n"])
    result = nestc("train tiny.nest --ranks 2 --data data.csv --json")
    assert result.status == 1
    assert result.err == f"error: {result.json['error']}\n"
    assert "`user`" in result.err
    assert "77" in result.err


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.slow
def test_ctrl_c_saves_and_leaves_no_process_and_no_folder(nestc_here, with_module, tmp_path):
    Path("scratch").mkdir()
    line = f"-m nestc train {with_module} --ranks 2 --epochs 1000000 --checkpoint run --json"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            while not any(Path("run").glob("step-*00")):
                assert command.poll() is None, command.stderr.read()
                time.sleep(0.1)
        finally:
            command.send_signal(signal.SIGINT)
        out, err = command.communicate()
    steps = read_manifest(Series(Path("run")).newest()).steps
    error = f"stopped by SIGINT; the run is saved in run at step {steps:,}"
    assert (command.returncode, json.loads(out)) == (1, {"error": error})
    pids = {pid for file in tmp_path.glob("*.pids") for pid in file.read_text().split()}
    assert len(pids) == 3
    assert "Traceback" not in err
    assert not any(is_running(int(pid)) for pid in pids)
    assert not list(Path("scratch").glob("nestc-*"))
    epochs = steps // 100 + 1
    resumed = nestc_here(f"train {with_module} --epochs {epochs} --checkpoint run --json").json
    assert (resumed["resumed_at"], resumed["steps"]) == (steps, 100 * epochs)
