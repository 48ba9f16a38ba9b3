"""Starts the ranks of a job, waits for them, and leaves none behind."""

import os
import subprocess
import sys

from nestc.cli.output import torchrun_rank
from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import JobFolder, Report

_GRACE_SECONDS = 10
_STANDARD_ERROR = 2
_RESTORE_TERMINAL = "\r\x1b[2K\x1b[?25h"  # clears the progress bar, and shows the cursor


def run_job(folder: JobFolder, ranks: int) -> Report | None:
    """Rank 0's report, if this command runs that rank. Raises the likeliest cause of a failure."""
    if ranks == 1:
        arguments, settings = ["nestc_runtime.job", str(folder.path)], {}
    else:
        arguments, settings = (
            ["nestc_runtime.job.loopback", str(folder.path), str(ranks)],
            _shared(ranks),
        )
    status = _run(arguments, settings)
    rank, report = torchrun_rank() or 0, folder.report()
    if status == 0 and (report or rank != 0):
        return report
    if ranks == 1:
        folder.put_death(rank, status)
    failures = folder.failures()
    raise NestError(min(failures).message if failures else f"torchrun ended with status {status}")


def _shared(ranks: int) -> dict[str, str]:
    """Settings for ranks that share this machine."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cores // ranks, 1)),
    }


def _run(arguments: list[str], settings: dict[str, str]) -> int:
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        # No file of the current folder may stand in for a module that torch imports.
        env=os.environ | settings | {"PYTHONSAFEPATH": "1"},
        stdin=subprocess.PIPE,  # every rank exits when this closes, even if we are killed
        stdout=_STANDARD_ERROR,
        start_new_session=True,  # Ctrl-C comes to us alone
    )
    try:
        return process.wait()
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
    process.terminate()
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.returncode and sys.stderr.isatty():
        sys.stderr.write(_RESTORE_TERMINAL)
