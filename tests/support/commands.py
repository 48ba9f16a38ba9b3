"""Spares a command's test the seconds that a new process takes to import torch."""

from nestc.cli import launch
from nestc_runtime.job.running import run
from nestc_runtime.network import Network


def run_ranks_here(monkeypatch):
    """From now on a command's job runs in this process, on one rank."""
    monkeypatch.setattr(launch, "_settings", lambda ranks: {})
    monkeypatch.setattr(launch, "_outcome", lambda folder, _: run(folder.job(), Network()))
