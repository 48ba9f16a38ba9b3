"""A fault on one real rank stops them all, with one message, and the run can be taken up again."""

import functools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nestc.cli import launch
from nestc_runtime.checkpoints.reading import open_checkpoint
from nestc_runtime.job.folder import JobFolder
from tests.support.forks import ForkedRank

RUN = "train tiny.nest --data data.csv --set batch=8 --save-every 2 --json --checkpoint"
ROWS = [f"{row % 20},{row % 3} {row % 7},{row % 2}\n" for row in range(48)]
MODULE = """\
import errno, os, pathlib, signal, torch

def fill_disk():
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.fsync = full

class Head(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 1)

    def forward(self, x):
        fault = pathlib.Path("fault")
        is_due = os.environ.get("RANK") == "1" and os.path.exists("run/step-000000002")
        if is_due and fault.exists():
            statement = fault.read_text()
            fault.unlink()
            exec(statement)
        return super().forward(x)
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture(autouse=True)
def files(program, monkeypatch):
    """Six steps. Rank 1's module runs the text of the file `fault`, once step 2 is saved."""
    Path("faulty.py").write_text(MODULE)
    Path("data.csv").write_text("user,seen,click\n" + "".join(ROWS))
    text = program.read_text().replace("linear(", 'module("faulty:Head", ')
    program.write_text(text.replace(", 1)", ", out = 1)"))
    monkeypatch.delitem(sys.modules, "faulty", raising=False)


@pytest.fixture
def failure(nestc, monkeypatch):
    """The one message of a command on two ranks, once all of them are seen to be gone."""

    def run(options="", prepare=None):
        ranks = []

        def start(folder, settings):
            ranks.append(ForkedRank(folder, settings, prepare))
            return ranks[-1]

        with monkeypatch.context() as patch:
            patch.setattr(launch, "_start", start)
            result = nestc(f"{RUN} run --ranks 2 {options}")
        assert (result.status, result.err.count("error:"), len(ranks)) == (1, 1, 2)
        for rank in ranks:
            with pytest.raises(ProcessLookupError):
                os.kill(rank.pid, 0)
        return result.json["error"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (KILL, "rank 1 was killed by signal 9"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 did not answer within 10 s"),
        ("raise KeyError('oops')", r"step 2, rank 1: .*KeyError: 'oops'"),
        ("self.bias.data.fill_(torch.nan)", "step 2, rank 1: the loss is nan"),
        ("fill_disk()", r"cannot save run/step-0+4 on rank 1: .*No space left on device"),
    ],
    ids=["killed", "stalled", "exception", "nan", "full disk"],
)
def test_the_rank_and_the_cause_are_named_and_nothing_is_lost(failure, nestc_here, fault, message):
    Path("fault").write_text(fault)
    assert re.match(message, failure("--timeout 10" if "STOP" in fault else ""))
    resumed, unbroken = (nestc_here(f"{RUN} {folder}").json for folder in ("run", "unbroken"))
    assert (resumed["resumed_at"], resumed["steps"]) == (2, 6)
    assert resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-6)


@pytest.mark.slow
def test_a_reader_that_fails_on_one_rank(failure):
    Path("data.csv").write_text("user,seen,click\n" + "".join(ROWS[:47]) + "1,2,maybe\n")
    assert failure().startswith("data.csv:49: column 3 (`click`): `maybe`")


def give_rank_1(package, rank):
    if rank == 1:
        job = JobFolder.job
        JobFolder.job = lambda folder: replace(job(folder), package=package, cpu_package=package)


def test_ranks_with_different_programs_are_refused_at_the_start(failure, nestc):
    nestc("compile tiny.nest -o other --set batch=8 --set dense=sgd(lr=0.1)")
    message = failure(prepare=functools.partial(give_rank_1, "other/tiny"))
    assert re.match("every rank must have the same program and settings, .* rank 1 has", message)
    assert not Path("run").exists()


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_and_it_resumes(nestc_here):
    Path("fault").write_text(KILL)
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --max-restarts=1"
    loopback = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    line = f"{torchrun} {loopback} -m nestc {RUN} run"
    out = subprocess.check_output([sys.executable, *line.split()], text=True)
    report = json.loads(out.splitlines()[-1])
    assert (report["resumed_at"], report["ranks"], open_checkpoint(Path("run")).manifest.steps) == (
        2,
        2,
        6,
    )
    assert report["loss"] == pytest.approx(nestc_here(f"{RUN} unbroken").json["loss"], abs=1e-6)


@pytest.mark.slow
def test_runs_killed_at_seeded_moments_end_with_the_weights_of_an_unbroken_one():
    study = [sys.executable, "-m", "benchmarks.kills", "--runs=3", "--ranks=2"]
    found = json.loads(subprocess.check_output(study, cwd=Path(__file__).parents[2]))
    assert found["killed"] == found["same bits"] + found["other ranks"] == 3
    assert found["in a save"] > 0
