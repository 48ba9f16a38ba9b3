"""The folder through which the command line and its ranks talk: a job in, outcomes out."""

import json
import os
import time
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from nestc_runtime.errors import NestError
from nestc_runtime.job.tasks import Job

Report = dict[str, Any]
"""The keys of a command's `--json`."""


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
        self._put("job.json", job.to_json())

    def job(self) -> Job:
        return Job.from_json((self.path / "job.json").read_text(encoding="utf-8"))

    def put_report(self, report: Report) -> None:
        self._put("report.json", json.dumps(report))

    def report(self) -> Report | None:
        """Only rank 0 writes one."""
        path = self.path / "report.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def put_failure(self, failure: Failure) -> None:
        self._put(f"failure-{failure.rank}.json", json.dumps(asdict(failure)))

    def failures(self) -> list[Failure]:
        return [Failure(**json.loads(p.read_bytes())) for p in self.path.glob("failure-*.json")]

    def put_warning(self, text: str) -> None:
        """The names sort by time, and no two writers share one."""
        self._put(f"warning-{time.monotonic_ns():020}-{os.getpid()}.json", json.dumps(text))

    def take_warnings(self) -> list[str]:
        """Those that ranks have put since the last call, oldest first."""
        paths = sorted(self.path.glob("warning-*.json"))
        texts = [json.loads(path.read_bytes()) for path in paths]
        for path in paths:
            path.unlink()
        return texts

    def _put(self, name: str, text: str) -> None:
        # A rank can be killed at any moment, so a file appears whole.
        draft = self.path / f".{name}"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)


def death(rank: int, status: int) -> Failure:
    """Of a rank that left no word of its own. The status is negative for a signal."""
    if status >= 0:
        ending = f"exited with status {status} before the job was done"
    else:
        hint = ", as the system does when memory runs out" if status == -9 else ""
        ending = f"was killed by signal {-status}{hint}"
    return Failure(Blame.DIED, rank, f"rank {rank} {ending}")
