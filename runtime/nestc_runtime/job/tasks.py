"""What a command asks of its ranks."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self, get_args

KEEP = 3
SAVE_SECONDS = 600.0


@dataclass(frozen=True)
class Training:
    data: str | None = None
    eval: str | None = None
    epochs: int = 1
    seed: int = 0
    shuffle: bool = False
    checkpoints: str | None = None
    save_steps: int | None = None  # with neither period: after each epoch, and each SAVE_SECONDS
    save_seconds: float | None = None
    keep: int = KEEP
    restart_data: bool = False
    tensorboard: str | None = None
    trace: str | None = None


@dataclass(frozen=True)
class Evaluation:
    checkpoint: str
    data: Sequence[str]


@dataclass(frozen=True)
class Inference:
    checkpoint: str
    data: str
    output: str


@dataclass(frozen=True)
class Export:
    checkpoint: str
    output: str  # the file of weights


@dataclass(frozen=True)
class Study:
    data: str | None
    samples: int  # of one worker in a step
    calibrates: bool


@dataclass(frozen=True)
class Diagnosis:
    """Of the job's device and ranks."""


Task = Training | Evaluation | Inference | Export | Study | Diagnosis
_TASKS = {task.__name__: task for task in get_args(Task)}


@dataclass(frozen=True)
class Job:
    package: str  # the generated package's folder
    task: Task
    module_folders: tuple[str, ...] = ()  # where the program's `module(...)` may be
    device: str = "auto"
    local_ranks: int = 1  # more than one if the command starts them all, and no torchrun does
    timeout: float | None = None  # seconds; else NESTC_TIMEOUT's

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"kind": type(self.task).__name__})

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        task = _TASKS[fields.pop("kind")](**fields.pop("task"))
        return cls(task=task, module_folders=tuple(fields.pop("module_folders")), **fields)
