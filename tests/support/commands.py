"""Spares a command's test the seconds that a new process takes to import torch."""

import sys
from contextlib import redirect_stdout

from nestc.cli import launch
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.running import run


def run_ranks_here(monkeypatch):
    """From now on a command's job runs in this process, on one rank."""

    def outcome(folder, _):
        with redirect_stdout(sys.stderr):  # as in a rank's own process
            return run(folder.job(), Network())

    monkeypatch.setattr(launch, "_settings", lambda ranks: {})
    monkeypatch.setattr(launch, "_outcome", outcome)
