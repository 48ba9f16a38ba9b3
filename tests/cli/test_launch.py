"""How a command ends when its ranks misbehave. The ranks here are stand-ins that load no torch."""

import os
import subprocess
import sys

import pytest

from nestc.cli import launch

PRELUDE = """\
import os, pathlib, signal, sys, time
from nestc_runtime.job.folder import Blame, Failure, JobFolder
folder, rank = JobFolder(pathlib.Path(sys.argv[1])), int(os.environ["RANK"])
def fail(blame, message):
    folder.put_failure(Failure(blame, rank, message))
    sys.exit(1)
"""
LOST = "fail(Blame.ANOTHER_RANK, 'rank 1 does not answer')"
STALL = "os.kill(os.getpid(), signal.SIGSTOP)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([LOST, "os.kill(os.getpid(), 9)", STALL], "rank 1 was killed by signal 9, as the system"),
        ([LOST, STALL], "rank 1 does not answer"),
        ([LOST, "time.sleep(0.1); fail(Blame.NAMED, 'data.csv:3')"], "data.csv:3"),
        ([STALL, "sys.exit(7)"], "rank 1 exited with status 7 before the job was done"),
        (["pass", "pass"], "rank 0 exited with status 0 before the job was done"),
    ],
)
def test_one_message_names_the_cause_and_no_rank_is_left(nestc, monkeypatch, ranks, message):
    started = []

    def start(folder, settings):
        script = PRELUDE + ranks[int(settings["RANK"])]
        command = [sys.executable, "-c", script, folder.path]
        started.append(subprocess.Popen(command, env=os.environ | settings))
        return started[-1]

    monkeypatch.setattr(launch, "_start", start)
    result = nestc(f"train tiny.nest --ranks {len(ranks)} --json")
    assert result.status == 1
    assert result.json["error"].startswith(message)
    assert result.err.count("error:") == 1
    assert all(process.returncode is not None for process in started)
