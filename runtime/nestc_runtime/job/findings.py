"""What a job measures for the simulator, which reads it without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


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
