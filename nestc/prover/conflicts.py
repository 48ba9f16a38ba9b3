"""The pairs of accesses whose order changes the result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from nestc.prover.order import IssueOrder
from nestc_runtime.plan import Access, Buffer, Keys, Operation, Plan, Wait, accesses


@dataclass(frozen=True)
class Use:
    """One access of one operation."""

    operation: Operation
    access: Access
    time: int  # when it is issued for batch 0 of the buffer


@dataclass(frozen=True)
class Conflict:
    """`first` must be done before `second` starts on the buffer's batch `apart` further on."""

    first: Use
    second: Use
    apart: int
    gap: int  # how many lines after `first` the host issues `second`

    @property
    def buffer(self) -> Buffer:
        return self.first.access.buffer

    @property
    def behind(self) -> int:
        """When `second` works on batch t, `first` works on batch t - behind."""
        return self.apart + self.first.access.batch - self.second.access.batch

    @property
    def reuses_slot(self) -> bool:
        return self.buffer.is_ring and self.apart != 0

    @property
    def keys(self) -> Keys:
        """The keys that both touch, with batches counted from that of `second`."""
        if self.reuses_slot:
            return Keys()  # each batch lays the slot out anew, so any two keys may meet
        return self.first.access.keys.shifted(-self.behind) & self.second.access.keys

    @property
    def wait(self) -> Wait:
        first, second = self.first.operation, self.second.operation
        return Wait(second, first, self.behind + first.lead - second.lead)


def uses_by_buffer(plan: Plan) -> dict[Buffer, list[Use]]:
    """Every access, the latest first."""
    issue = IssueOrder(plan)
    uses = [
        Use(operation, access, issue.time(operation, -access.batch))
        for operation in plan.operations
        for access in accesses(operation, plan)
    ]
    by_buffer = defaultdict(list)
    for use in sorted(uses, key=lambda use: -use.time):
        by_buffer[use.access.buffer].append(use)
    return by_buffer


def conflicts(plan: Plan) -> Iterator[Conflict]:
    """For each access, its last conflict with each stream. Stream order covers earlier ones."""
    period = len(plan.operations)
    for buffer, uses in uses_by_buffer(plan).items():
        for stream in dict.fromkeys(use.operation.stream for use in uses):
            on_stream = [use for use in uses if use.operation.stream == stream]
            changing = [use for use in on_stream if use.access.changes]
            for second in uses:
                rivals = on_stream if second.access.changes else changing
                if rivals and buffer.is_ring:
                    yield from _within_batch(rivals, second)
                    yield _conflict(rivals[0], second, plan.ring_size(buffer), period)
                elif rivals:
                    yield from _across_batches(rivals, second, period)


def _conflict(first: Use, second: Use, apart: int, period: int) -> Conflict:
    return Conflict(first, second, apart, second.time + apart * period - first.time)


def _within_batch(rivals: Iterable[Use], second: Use) -> Iterator[Conflict]:
    for first in rivals:
        if first.time < second.time and first.access.shares_parts(second.access):
            conflict = Conflict(first, second, 0, second.time - first.time)
            if conflict.keys.possible:
                yield conflict
                return


def _across_batches(rivals: Iterable[Use], second: Use, period: int) -> Iterator[Conflict]:
    """A buffer that all batches share: two accesses conflict if one key can meet both."""
    closest_first = sorted(rivals, key=lambda first: (second.time - first.time - 1) % period)
    rivals = [first for first in closest_first if first.access.keys.possible]
    if not (rivals and second.access.keys.possible):
        return
    # Far enough apart, two conditions name no batch in common, so this ends.
    for laps in count():
        for first in rivals:
            apart = (first.time - second.time) // period + 1 + laps
            conflict = _conflict(first, second, apart, period)
            if conflict.keys.possible:
                yield conflict
                return
