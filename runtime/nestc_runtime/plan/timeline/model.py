"""A plan's operations, laid out in time on every rank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from nestc_runtime.plan import HOST, Buffer, Kind, Operation, Plan, accesses


@dataclass(frozen=True)
class Span:
    """One operation's work on one batch. Times are milliseconds, on a clock that ranks share."""

    rank: int
    operation: Operation
    batch: int
    start: float
    end: float
    cpu: float | None = None  # how much of that its thread spent running, if measured

    @property
    def stream(self) -> str:
        return self.operation.stream

    @property
    def name(self) -> str:
        return f"{self.operation.name}[{self.batch}]"

    @property
    def ms(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    plan: Plan
    spans: tuple[Span, ...]
    measured: bool = False  # or else simulated

    @cached_property
    def ranks(self) -> list[int]:
        return sorted({span.rank for span in self.spans})

    @cached_property
    def streams(self) -> tuple[str, ...]:
        return self.plan.streams

    @cached_property
    def batches(self) -> list[int]:
        return sorted({span.batch for span in self.spans})

    @cached_property
    def collectives(self) -> frozenset[Operation]:
        return frozenset(o for o in self.plan.operations if is_collective(o, self.plan))

    def find(self, rank: int, operation: Operation, batch: int) -> Span | None:
        return self._spans.get((rank, operation, batch))

    def between(self, first: int, last: int) -> Self:
        """The part of the timeline that works on the batches from `first` to `last`."""
        return replace(self, spans=tuple(s for s in self.spans if first <= s.batch <= last))

    def waits(self) -> Iterator[tuple[Span, Span]]:
        """For each time that one of the plan's waits applied: what was waited for, and by what."""
        waits_of = {operation: self.plan.waits_of(operation) for operation in self.plan.operations}
        for span in self.spans:
            for wait in waits_of[span.operation]:
                if target := self._earlier(span, wait.target, wait.distance):
                    yield target, span

    def blocker(self, span: Span) -> Span | None:
        """The predecessor of the span that ended last, and so decided when it could start."""
        before = (self._earlier(span, *edge) for edge in self._predecessors[span.operation])
        return max(filter(None, before), key=lambda earlier: earlier.end, default=None)

    def frozen_window(self, rank: int, batch: int) -> tuple[float, float] | None:
        """The times of a batch's first exchange of rows and of its last exchange of gradients."""
        inside = (self.find(rank, o, batch) for o in self.plan.operations if o.kind.per_micro_batch)
        spans = list(filter(None, inside))
        return (min(s.start for s in spans), max(s.end for s in spans)) if spans else None

    def dense_spans(self, rank: int) -> list[Span]:
        dense = (s for s in self.spans if s.rank == rank and s.operation.kind is Kind.DENSE)
        return sorted(dense, key=lambda span: (span.start, span.batch))

    def _earlier(self, span: Span, operation: Operation, distance: int) -> Span | None:
        iteration = span.batch - span.operation.lead - distance
        return self.find(span.rank, operation, iteration + operation.lead)

    @cached_property
    def _spans(self) -> dict[tuple[int, Operation, int], Span]:
        return {(span.rank, span.operation, span.batch): span for span in self.spans}

    @cached_property
    def _predecessors(self) -> dict[Operation, list[tuple[Operation, int]]]:
        return issued_predecessors(self.plan)


def predecessors(plan: Plan) -> dict[Operation, list[tuple[Operation, int]]]:
    """What must end before each operation starts, and how many iterations earlier it is issued.

    That is the last on its stream, the last on the host that issues it, and those it waits for.
    """
    latest = {operation.stream: (operation, 1) for operation in plan.operations}
    before = {}
    for operation in plan.operations:
        before[operation] = [latest[s] for s in sorted({operation.stream, HOST} & latest.keys())]
        latest[operation.stream] = (operation, 0)
    for wait in plan.waits:
        before[wait.waiter].append((wait.target, wait.distance))
    return before


def issued_predecessors(plan: Plan) -> dict[Operation, list[tuple[Operation, int]]]:
    """`predecessors`, less a refuted plan's waits for work that is not yet issued."""
    line = {operation: place for place, operation in enumerate(plan.operations)}
    return {
        operation: [(o, back) for o, back in before if line[o] - back * len(line) < line[operation]]
        for operation, before in predecessors(plan).items()
    }


def is_collective(operation: Operation, plan: Plan) -> bool:
    return any(access.buffer is Buffer.NETWORK for access in accesses(operation, plan))
