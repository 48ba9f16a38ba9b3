"""One rank of `nestc train`: `python -m nestc_runtime.job FOLDER`."""

import os
import sys
import sysconfig
import threading
import traceback
from pathlib import Path

from nestc_runtime.errors import NestError, StepError
from nestc_runtime.job.folder import Blame, Failure, JobFolder


def main(folder: JobFolder) -> int:
    threading.Thread(target=_follow_command, daemon=True).start()
    rank = int(os.environ.get("RANK", "0"))
    try:
        from nestc_runtime.job.training import run  # seconds of importing, with the watch on

        report = run(folder.job(), rank, int(os.environ.get("WORLD_SIZE", "1")))
        if rank == 0:
            folder.put_report(report)
    except Exception as error:
        if os.environ.get("NESTC_TRACEBACK"):
            traceback.print_exc()
        folder.put_failure(describe(error, rank))
        return 1
    return 0


def _follow_command() -> None:
    """Standard input is a pipe from `nestc train`, which closes however that command ends."""
    while os.read(0, 1):
        pass
    os._exit(1)


def describe(error: Exception, rank: int) -> Failure:
    if isinstance(error, NestError):
        blame = Blame.ANOTHER_RANK if isinstance(error, StepError) else Blame.NAMED
        return Failure(blame, rank, str(error))
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frame = ([each for each in frames if not each.filename.startswith(libraries)] or frames)[-1]
    message = (
        f"rank {rank} failed at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}\n"
        "help: set NESTC_TRACEBACK=1 to see how it got there"
    )
    return Failure(Blame.UNEXPECTED, rank, message)


if __name__ == "__main__":
    if status := main(JobFolder(Path(sys.argv[1]))):
        sys.stdout.flush()
        os._exit(status)  # a thread may be waiting for a rank that is gone
