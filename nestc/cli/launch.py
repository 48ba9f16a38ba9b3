"""Starts the ranks of a job, waits for them, and leaves none behind."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nestc.cli.output import show_warning, torchrun_rank
from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import Blame, JobFolder, Report, death
from nestc_runtime.job.tasks import Job, Task

if TYPE_CHECKING:
    from nestc.cli.machines import Packages
    from nestc.compiler import Package

GRACE_SECONDS = 2.0  # after one rank fails, for the others to say what they know
_POLL_SECONDS = 0.05
_STANDARD_ERROR = 2
_PR_SET_PDEATHSIG = 1
_RESTORE_TERMINAL = "\r\x1b[2K\x1b[?25h"  # clears the progress bar, and shows the cursor

Processes = Mapping[int, subprocess.Popen[bytes]]


class Signalled(BaseException):
    """A signal asked the command to stop."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(f"stopped by {self.signal.name}")


@contextmanager
def stopping_on(*signals: signal.Signals) -> Iterator[None]:
    """Turns a signal to stop into an exception, so that a command cleans up and says so."""

    def stop(number: int, _frame: object) -> None:
        raise Signalled(number)

    # Under `nohup`, SIGHUP is to stay ignored.
    heard = [s for s in signals if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
    before = {each: signal.signal(each, stop) for each in heard}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def local_ranks(asked: int | None) -> int:
    """How many ranks this command starts: under torchrun or srun, only its own."""
    if torchrun_rank() is None:
        return asked or 1
    if asked not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise typer.BadParameter(f"{_launcher()} has started {started}", param_hint="'--ranks'")
    return 1


def _launcher() -> str:
    by_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    return "srun" if by_srun else "torchrun"


def run_job(
    file: Path,
    package: "Package | Packages",
    task: Task,
    ranks: int,
    device: str,
    timeout: float | None = None,
) -> Report | None:
    """Rank 0's report, if this command runs that rank. Raises the likeliest cause of a failure.

    Of several packages, the ranks take the one for the kind of device that they find.
    """
    module_folders = str(Path.cwd()), str(file.resolve().parent)
    with tempfile.TemporaryDirectory(prefix="nestc-", ignore_cleanup_errors=True) as scratch:
        folder = JobFolder(Path(scratch))
        by_kind = package if isinstance(package, Mapping) else {"accelerator": package}
        written = {kind: str(each.write(Path(scratch) / kind)) for kind, each in by_kind.items()}
        usual, on_cpu = written.get("accelerator") or written["cpu"], written.get("cpu")
        folder.put_job(Job(usual, task, module_folders, device, ranks, timeout, on_cpu))
        processes: dict[int, subprocess.Popen[bytes]] = {}
        try:
            for rank, settings in _settings(ranks).items():
                processes[rank] = _start(folder, settings)
            return _outcome(folder, processes)
        finally:
            _kill(processes)


def _settings(ranks: int) -> dict[int, dict[str, str]]:
    """Each rank's environment, as torchrun would set it."""
    if ranks == 1:
        return {torchrun_rank() or 0: {}}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cores // ranks, 1)),
    }
    return {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)}


def _start(folder: JobFolder, settings: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "nestc_runtime.job", str(folder.path)],
        # No file of the current folder may stand in for a module that torch imports.
        env=os.environ | settings | {"PYTHONSAFEPATH": "1"},
        stdin=subprocess.PIPE,  # every rank exits when this closes, even if we are killed
        preexec_fn=_killed_with_parent() if sys.platform == "linux" else None,
        stdout=_STANDARD_ERROR,
        start_new_session=True,  # Ctrl-C comes to us alone
    )


def _killed_with_parent() -> Callable[[], object]:
    """For a new process to call. A rank that is stopped cannot see its standard input close."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _outcome(folder: JobFolder, processes: Processes) -> Report | None:
    try:
        _wait(folder, processes)
    except Signalled as signalled:
        for process in processes.values():
            process.send_signal(signalled.signal)
            process.send_signal(signal.SIGCONT)  # a stopped rank would never hear it
        _wait(folder, processes)  # for the ranks to save, unless a second signal comes
        if not any(failure.blame <= Blame.NAMED for failure in folder.failures()):
            raise
    statuses = {rank: process.poll() for rank, process in processes.items()}
    report = folder.report()
    if set(statuses.values()) == {0} and (report or 0 not in processes):
        return report
    failures = {failure.rank: failure for failure in folder.failures()}
    ended = {rank: status for rank, status in statuses.items() if status is not None}
    for rank in [rank for rank, status in ended.items() if status] or ended:
        failures.setdefault(rank, death(rank, ended[rank]))
    raise NestError(min(failures.values()).message)


def _wait(folder: JobFolder, processes: Processes) -> None:
    """Until all have ended, or for a little after one has failed."""
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes.values()]
        for text in folder.take_warnings():
            show_warning(text)
        if None not in statuses:
            return
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)


def _kill(processes: Processes) -> None:
    for process in processes.values():
        process.kill()
    for process in processes.values():
        process.communicate()
    if any(process.returncode for process in processes.values()) and sys.stderr.isatty():
        sys.stderr.write(_RESTORE_TERMINAL)
