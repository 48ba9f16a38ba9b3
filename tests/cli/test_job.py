"""The parts of a rank that need no process."""

import io
import re

import torch
from rich.console import Console

from nestc_runtime.errors import DataError, NetworkError
from nestc_runtime.job.__main__ import describe
from nestc_runtime.job.folder import death
from nestc_runtime.job.progress import EpochProgress
from nestc_runtime.training.trainer import Step


def shown(terminal):
    """Eight steps of 100 samples: the first takes three seconds, and the others one."""
    file = io.StringIO()
    console = Console(file=file, force_terminal=terminal, force_interactive=terminal, width=100)
    with EpochProgress("epoch 1/1", 8, console, iter([0, *range(3, 11)]).__next__) as progress:
        for step in range(1, 9):
            progress.advance(Step(step - 1, loss=torch.tensor(1 / step), samples=100))
    return file.getvalue()


def test_progress_in_a_log_is_plain_lines_with_none_repeated():
    assert shown(terminal=False).splitlines() == [
        "epoch 1/1  step 3  loss 0.3333  100 samples/s",
        "epoch 1/1  step 8  loss 0.1250  100 samples/s",
    ]


def test_progress_on_a_terminal_is_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"━.* step 4  loss 0.2500  100 samples/s", shown(terminal=True))


def test_the_failure_nearest_to_the_cause_comes_first():
    echo = describe(NetworkError("the connection to rank 1 was lost"), rank=0)
    killed, named = death(1, -9), describe(DataError("data.csv:3"), rank=2)
    assert sorted([echo, killed, named]) == [named, killed, echo]


def test_an_unexpected_error_names_the_line_outside_the_libraries():
    try:
        re.compile("(")
    except re.error as error:
        message = describe(error, rank=1).message
    assert re.match(r"rank 1 failed at .*test_job.py:\d+: \w*rror: missing \)", message)
