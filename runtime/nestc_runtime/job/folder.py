"""The folder through which the command line and its ranks talk: a job in, outcomes out."""

import json
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path


@dataclass(frozen=True)
class Job:
    package: str  # the generated package's folder
    module_folders: list[str]  # where the program's `module(...)` may be
    data: str | None
    eval: str | None
    epochs: int
    seed: int
    shuffle: bool
    device: str


@dataclass(frozen=True)
class Report:
    steps: int
    samples: int
    loss: float
    metrics: dict[str, float]
    seconds: float
    ranks: int


class Blame(IntEnum):
    """One fault makes every rank fail. The lowest of these is the nearest to its cause."""

    NAMED = 0  # one of nestc's own errors
    DIED = 1
    UNEXPECTED = 2
    ANOTHER_RANK = 3


@dataclass(frozen=True, order=True)
class Failure:
    blame: int
    rank: int
    message: str


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def put_job(self, job: Job) -> None:
        self._put("job.json", job)

    def job(self) -> Job:
        return Job(**json.loads((self.path / "job.json").read_bytes()))

    def put_report(self, report: Report) -> None:
        self._put("report.json", report)

    def report(self) -> Report | None:
        """Only rank 0 writes one."""
        path = self.path / "report.json"
        return Report(**json.loads(path.read_bytes())) if path.exists() else None

    def put_failure(self, failure: Failure) -> None:
        self._put(f"failure-{failure.rank}.json", failure)

    def failures(self) -> list[Failure]:
        return [Failure(**json.loads(p.read_bytes())) for p in self.path.glob("failure-*.json")]

    def put_death(self, rank: int, status: int) -> None:
        """Notes a rank's exit status, negative for a signal, unless it left a word of its own."""
        if not any(failure.rank == rank for failure in self.failures()):
            self.put_failure(Failure(Blame.DIED, rank, f"rank {rank} {_ending(status)}"))

    def _put(self, name: str, record: Job | Report | Failure) -> None:
        # A rank can be killed at any moment, so a file appears whole.
        draft = self.path / f".{name}"
        draft.write_text(json.dumps(asdict(record)), encoding="utf-8")
        draft.replace(self.path / name)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before the job was done"
    hint = ", as the system does when memory runs out" if status == -9 else ""
    return f"was killed by signal {-status}{hint}"
