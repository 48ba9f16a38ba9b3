"""One rank of a command: `python -m nestc_runtime.job FOLDER`."""

import gc
import os
import signal
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from nestc_runtime.errors import NestError, NetworkError, StepError, printable
from nestc_runtime.job.folder import Blame, Failure, JobFolder, Stopped


def main(folder: JobFolder) -> None:
    rank = int(os.environ.get("RANK", "0"))
    try:
        from nestc_runtime.job.running import run_rank  # seconds of importing, with the watch on

        report = run_rank(folder, rank)
        if rank == 0:
            folder.put_report(report)
    except Exception as error:
        if os.environ.get("NESTC_TRACEBACK"):
            traceback.print_exc()
        _fail(folder, describe(error, rank))


def describe(error: Exception, rank: int) -> Failure:
    if isinstance(error, Stopped):
        return Failure(Blame.STOPPED, rank, str(error))
    if isinstance(error, NestError):
        echo = isinstance(error, StepError | NetworkError)
        return Failure(Blame.ANOTHER_RANK if echo else Blame.NAMED, rank, str(error))
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frame = ([each for each in frames if not each.filename.startswith(libraries)] or frames)[-1]
    message = (
        f"rank {rank} failed at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}\n"
        "help: set NESTC_TRACEBACK=1 to see how it got there"
    )
    return Failure(Blame.UNEXPECTED, rank, message)


def _fail(folder: JobFolder, failure: Failure) -> NoReturn:
    """Exits at once, since a thread may be waiting for a rank that is gone."""
    try:
        folder.put_failure(failure)
    except OSError:  # the disk that is full may be this one
        print(f"error: {printable(failure.message)}", file=sys.stderr)
    sys.stdout.flush()
    os._exit(1)


def _follow_command() -> None:
    """Standard input is a pipe from the command, which closes however that command ends."""
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    gc.set_threshold(700, 10, 1000)  # full collections would take a tenth of importing torch
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_follow_command, daemon=True).start()
    main(JobFolder(Path(sys.argv[1])))
