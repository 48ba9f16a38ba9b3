"""What a command asks of its ranks, and what they measure for the simulator. It needs no torch."""

from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class TableSurvey:
    frequencies: Mapping[int, int]  # by count, how many keys were seen that many times
    # Once samples are clustered, by the number of micro-batches: the share of a worker's keys
    # that each is the first to use, and the last.
    first_uses: Mapping[int, Sequence[float]]
    last_uses: Mapping[int, Sequence[float]]

    def shares(self, micro_batches: int, last: bool) -> Sequence[float] | None:
        return (self.last_uses if last else self.first_uses).get(micro_batches)


@dataclass(frozen=True)
class Survey:
    """The ids of some of the user's data."""

    samples: int
    lengths: Mapping[str, float]  # the mean, for each list
    tables: Mapping[str, TableSurvey]


@dataclass(frozen=True)
class Timing:
    """A few real steps at one batch size, in milliseconds of a step on a mean rank."""

    samples: float  # of one rank
    step_ms: float
    local_ms: Mapping[str, float]  # by kind of operation, less any time spent waiting for a link
    other_ms: float  # CPU time outside any operation: the executor's, and the network stack's


@dataclass(frozen=True)
class Probe:
    """A short real run."""

    ranks: int
    one_core: bool  # whether a rank's streams take turns on it
    link_gb_s: float | None
    latency_us: float | None
    timings: Sequence[Timing]
