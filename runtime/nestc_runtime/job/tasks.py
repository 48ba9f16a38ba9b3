"""What a command asks of its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

KEEP = 3
SAVE_SECONDS = 600.0

Best = Literal["max", "min", "one"]
"""Which values of a metric are the best: the highest, the lowest, or the nearest to 1."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A task that reads data files."""

    header: bool | None = None  # whether text files have one; None finds out
    quotes: bool = True  # False reads `"` as text


@dataclass(frozen=True)
class Training(Reading):
    data: Sequence[str] | None = None
    eval: Sequence[str] | None = None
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
    log: str | None = None
    eval_steps: int | None = None
    eval_seconds: float | None = None
    keep_best: str | None = None  # a metric's name
    best_is: Best = "max"
    patience: int | None = None
    warm_start: str | None = None
    resume_from: int | None = None
    incremental: bool = False
    new_only: bool = False
    follow: bool = False  # which implies `new_only`


@dataclass(frozen=True)
class Evaluation(Reading):
    checkpoint: str
    data: Sequence[str]


@dataclass(frozen=True)
class Inference(Reading):
    checkpoint: str
    data: Sequence[str]
    output: str
    keep: Sequence[str] = ()  # columns of the data to copy


@dataclass(frozen=True)
class Export:
    checkpoint: str
    output: str  # a package's file of weights, or a graph's file
    all_tables: bool = True  # or else those that the outputs read
    since: str | None = None  # a checkpoint, if only the changes since then are wanted
    format: Literal["package", "pt2", "onnx"] = "package"
    int8: bool = False  # the tables' rows


@dataclass(frozen=True)
class Study(Reading):
    data: str | None
    samples: int  # of one worker in a step
    calibrates: bool


@dataclass(frozen=True)
class Diagnosis:
    """Of the job's device and ranks."""


Task = Training | Evaluation | Inference | Export | Study | Diagnosis


@dataclass(frozen=True)
class Job:
    package: str  # the generated package's folder
    task: Task
    module_folders: tuple[str, ...] = ()  # where the program's `module(...)` may be
    device: str = "auto"
    local_ranks: int = 1  # more than one if the command starts them all, and no torchrun does
    timeout: float | None = None  # seconds; else NESTC_TIMEOUT's
    cpu_package: str | None = None  # one planned for CPUs, which ranks on a CPU take instead
