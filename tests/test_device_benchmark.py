"""`python -m benchmarks.device`, on `virtual` at toy size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from benchmarks.device import __main__ as runner
from benchmarks.device import plain
from benchmarks.device.findings import attempt
from benchmarks.device.models import model_named
from benchmarks.device.steps import activity_of
from nestc_runtime.training.negatives import drawn_ids
from tests.support.ranks import build

ROOT = Path(__file__).parents[1]


def benchmark(*options, path=""):
    command = [sys.executable, "-m", "benchmarks.device", *map(str, options)]
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout), done.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_part_runs_on_virtual_though_another_package_is_named_tests(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").write_text("raise ImportError('the wrong package')")
    rows = "".join(f"{row},{row % 3},1,{900 * row},{row % 2}\n" for row in range(6))
    (train := tmp_path / "clicks-train.csv").write_text(
        f"user_id,video_id,tab,duration_ms,is_click\n{rows}"
    )
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(train), tmp_path / "clicks-test.parquet")
    options = "--device", "virtual", "--patience", 2, "--kuairand", tmp_path
    status, found, shown = benchmark(*options, path=tmp_path)
    assert status == 0, shown
    assert [run["ranks"] for run in found["parity"]] == [1, 2]
    assert {"hstu", "fuxi", "transformer"} < {run.get("block") for run in found["attention"]}
    assert [run["device"] for run in found["clicks"]] == ["cpu", "virtual"]
    assert {"gather", "update"} < {each["kernel"] for each in found["kernels"]}
    for model in ("onehot", "multihot", "hstu"):
        for figure in ("step_ms", "of_matmul", "idle"):
            assert {"plain", "nestc"} <= {x["system"] for x in found[model] if figure in x}


@pytest.mark.slow
def test_a_cpu_is_refused_before_any_other_part():
    status, found, shown = benchmark("--device", "cpu")
    assert (status, list(found)) == (1, ["machine"])
    assert "needs an accelerator" in shown


FAULTY_PARTS = """
import os, sys, time
from benchmarks.device import part

def findings_of(name, device, data):
    yield {"began": name}
    if name == "hstu":
        time.sleep(60)
    elif name == "kernels":
        os._exit(7)
    elif name == "parity":
        raise KeyError("oops")

part.findings_of = findings_of
part.main(*sys.argv[1:])
"""


def test_a_part_that_fails_crashes_or_hangs_keeps_its_results_and_stops_no_other(
    monkeypatch, capfd
):
    def start(command, popen=subprocess.Popen, **options):
        return popen([sys.executable, "-c", FAULTY_PARTS, *command[3:]], **options)

    monkeypatch.setattr(subprocess, "Popen", start)
    rounds = (("machine", "parity", "kernels", "hstu"), 3), (("onehot",), 60)
    monkeypatch.setattr(runner, "ROUNDS", rounds)
    assert runner.main([]) == 1
    out, shown = capfd.readouterr()
    found = json.loads(out)
    assert all(findings[0] == {"began": part} for part, findings in found.items())
    assert {part: findings[-1].get("error") for part, findings in found.items()} == {
        "machine": None,
        "parity": "KeyError: 'oops'",
        "kernels": "exit status 7",
        "hstu": "not done within 3 s",
        "onehot": None,
    }
    assert "in findings_of" in shown.partition("Timeout")[2], "it says where it was stuck"


def test_the_whole_run_ends_within_eight_minutes():
    assert sum(seconds for _, seconds in runner.ROUNDS) + runner.KILL_SECONDS < 8 * 60 - 10


def test_a_case_that_fails_is_a_finding():
    found = list(attempt({"case": 1}, ({"half": 1 / n} for n in (2, 0))))
    assert found[0] == {"case": 1, "half": 0.5}
    assert (found[1]["ok"], found[1]["error"]) == (False, "ZeroDivisionError: division by zero")


def test_kernels_that_overlap_count_once_and_uploads_not_at_all():
    spans = [("a", 0, 2000), ("b", 1000, 2000), ("b", 1500, 500), ("Memcpy HtoD", 3000, 4000)]
    events = [{"name": name, "ts": start, "dur": length} for name, start, length in spans]
    found = activity_of(events, steps=2, step_ms=6)
    assert found == {"idle": 0.75, "launches": 2, "busiest_ms": {"b": 1.25, "a": 1}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multihot", "hstu"])
def test_the_baseline_trains_the_same_model(name, monkeypatch):
    monkeypatch.setattr(plain, "RATE", 0.05)
    torch.manual_seed(0)
    model = model_named(name, toy=True)
    baseline = model.plain()
    exact = model.settings | {"autocast": "false"}
    with build(model.program, **exact).Trainer(device="cpu") as trainer:
        trainer.load_state_dict(baseline.state_dict())
        ours = [float(step.loss) for step in trainer.train(model.batches)]
        draws = trainer.spec.train.draws
    batches = [
        baseline.prepared(batch, *(torch.as_tensor(drawn_ids(draw, 0, step)) for draw in draws))
        for step, batch in enumerate(model.batches)
    ]
    theirs = [float(loss) for loss in plain.Loop(baseline, autocast=False).train(batches)]
    assert ours == pytest.approx(theirs, rel=1e-4)
