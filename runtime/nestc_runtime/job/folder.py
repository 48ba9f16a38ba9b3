"""The folder through which the command line and its ranks talk: a job in, outcomes out."""

import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, cast

from nestc_runtime.errors import NestError
from nestc_runtime.job.tasks import Job

Report = dict[str, Any]
"""What rank 0 tells its command: mostly the keys of `--json`."""


class Stopped(NestError):
    """The ranks were asked to stop, and have saved."""


class Blame(IntEnum):
    """One fault makes every rank fail. The lowest of these is the nearest to its cause."""

    STOPPED = 0
    NAMED = 1  # one of nestc's own errors
    DIED = 2
    UNEXPECTED = 3
    ANOTHER_RANK = 4


@dataclass(frozen=True, order=True)
class Failure:
    blame: int
    rank: int
    message: str


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def put_job(self, job: Job) -> None:
        self._put("job", job)

    def job(self) -> Job:
        return cast(Job, _read(self.path / "job"))

    def put_report(self, report: Report) -> None:
        self._put("report", report)

    def report(self) -> Report | None:
        """Only rank 0 writes one."""
        return next(map(_read, self.path.glob("report")), None)

    def put_failure(self, failure: Failure) -> None:
        self._put(f"failure-{failure.rank}", failure)

    def failures(self) -> list[Failure]:
        return list(map(_read, self.path.glob("failure-*")))

    def put_warning(self, text: str) -> None:
        """The names sort by time, and no two writers share one."""
        self._put(f"warning-{time.monotonic_ns():020}-{os.getpid()}", text)

    def take_warnings(self) -> Iterator[str]:
        """Those that ranks have put since the last call, oldest first."""
        for path in sorted(self.path.glob("warning-*")):
            yield _read(path)
            path.unlink()

    def _put(self, name: str, value: object) -> None:
        # A rank can be killed at any moment, so a file appears whole.
        draft = self.path / f".{name}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self.path / name)


def _read(path: Path) -> Any:
    """The folder is private to one command, so it holds no stranger's pickle."""
    return pickle.loads(path.read_bytes())


def death(rank: int, status: int) -> Failure:
    """Of a rank that left no word of its own. The status is negative for a signal."""
    if status >= 0:
        ending = f"exited with status {status} before the job was done"
    else:
        hint = ", as the system does when memory runs out" if status == -9 else ""
        ending = f"was killed by signal {-status}{hint}"
    return Failure(Blame.DIED, rank, f"rank {rank} {ending}")
