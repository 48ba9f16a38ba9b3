"""Replaces the cluster's rates for local work with those of a short real run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nestc.simulator.events import Phase, Resource
from nestc.simulator.stages import Cost
from nestc_runtime.job.tasks import Probe
from nestc_runtime.plan import Buffer, Kind, Operation, Work

Costs = Mapping[Operation, Cost]

_ON_KEYS = {x for x in Kind if x.record.work is Work.LOOKUP and Buffer.NETWORK in x.record.modifies}


class Sample(NamedTuple):
    """What the formulas say of some work, and the milliseconds that it took."""

    starts: float
    size: float
    ms: float


@dataclass(frozen=True)
class Line:
    a_start: float
    a_unit: float

    @classmethod
    def through(cls, samples: Sequence[Sample]) -> Self:
        """Fits a line through the first and last samples, with neither term below zero."""
        large, small = samples[0], samples[-1]
        if not large.starts:  # it had nothing to work on
            return cls(0, 0)
        if not large.size:
            return cls(large.ms / large.starts, 0)
        spread = large.size - small.size
        slope = (
            (large.ms - small.ms) / spread if spread > 0.01 * large.size else large.ms / large.size
        )
        slope = min(max(slope, 0), large.ms / large.size)
        return cls((large.ms - slope * large.size) / large.starts, slope)

    def at(self, starts: float, size: float) -> float:
        return self.a_start * starts + self.a_unit * size


@dataclass(frozen=True)
class Calibration:
    one_core: bool
    kinds: Mapping[Kind, Line]  # over kernel launches, and the formulas' local milliseconds
    other: Line  # CPU time outside any operation: over operations and handoffs, and bytes sent

    @classmethod
    def of(cls, probe: Probe, modelled: Sequence[Costs]) -> Self:
        """`modelled` is what the formulas give for each of the probe's timings."""
        kinds, other = defaultdict(list), []
        for timing, costs in zip(probe.timings, modelled, strict=True):
            for kind in {operation.kind for operation in costs}:
                alike = [cost for operation, cost in costs.items() if operation.kind is kind]
                launches, size = sum(c.launches for c in alike), sum(c.local_ms for c in alike)
                kinds[kind].append(Sample(launches, size, timing.local_ms.get(kind, 0)))
            sent = sum(cost.transfer.bytes for cost in costs.values())
            starts = sum(1 + cost.handoffs for cost in costs.values())
            other.append(Sample(starts, sent, timing.other_ms))
        lines = {kind: Line.through(samples) for kind, samples in kinds.items()}
        return cls(probe.one_core, lines, Line.through(other))

    def phases(self, operation: Operation, cost: Cost) -> list[Phase]:
        # A kind that the short run's plan lacked is timed like another that moves keys, or rows.
        alike = Kind.ROUTE if operation.kind in _ON_KEYS else Kind.ROWS
        line = self.kinds.get(operation.kind, self.kinds[alike])
        local, link = line.at(cost.launches, cost.local_ms), {Resource.NETWORK: cost.transfer.ms}
        if not self.one_core:
            return [{cost.resource: local}, link]
        carrying = {Resource.CPU: self.other.at(0, cost.transfer.bytes)}
        return [{Resource.CPU: local + self.other.at(1 + cost.handoffs, 0)}, link | carrying]
