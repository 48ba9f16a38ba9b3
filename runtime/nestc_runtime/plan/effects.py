"""What each operation touches.

The prover reasons from `accesses`, and the executor hands an operation those buffers and no
others. A plan cannot declare effects of its own, so it cannot declare false ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from nestc_runtime.plan.kinds import Buffer, Kind
from nestc_runtime.plan.model import Keys, Operation, Plan


class Mode(StrEnum):
    READ = "reads"
    WRITE = "writes"
    MODIFY = "modifies"


@dataclass(frozen=True)
class Access:
    """One buffer as an operation uses it. Batches are counted from the operation's own."""

    mode: Mode
    buffer: Buffer
    batch: int = 0
    parts: range | None = None  # None is all of it
    keys: Keys = Keys()

    @property
    def changes(self) -> bool:
        return self.mode is not Mode.READ

    def shares_parts(self, other: "Access") -> bool:
        if self.parts is None or other.parts is None:
            return True
        return self.parts.start < other.parts.stop and other.parts.start < self.parts.stop

    def overlaps(self, other: "Access") -> bool:
        """Whether two operations on one batch can meet in a part and a key."""
        return self.shares_parts(other) and (self.keys & other.keys).possible


_EARLY_PART = -1
_FED_BY = {kind: [other for other in Kind if kind in other.record.feeds] for kind in Kind}


def accesses(operation: Operation, plan: Plan) -> tuple[Access, ...]:
    """Everything that the operation may read or change."""
    record = operation.kind.record
    return (
        *_reads(*record.reads),
        *_by_key_or_part(operation, plan),
        *(Access(Mode.WRITE, buffer) for buffer in record.writes),
        *(Access(Mode.MODIFY, buffer) for buffer in record.modifies),
        *_because_of_others(operation.kind, plan),
    )


def _reads(*buffers: Buffer) -> Iterator[Access]:
    return (Access(Mode.READ, buffer) for buffer in buffers)


def _because_of_others(kind: Kind, plan: Plan) -> Iterator[Access]:
    """What other operations of the plan add to the work of this one."""
    if kind.record.selects_for:
        for batch in plan.consulted_by(*kind.record.selects_for):
            yield Access(Mode.READ, Buffer.OWNED if batch < 0 else Buffer.REQUESTS, batch)
    if kind is Kind.PREFETCH:
        yield from _reads(Buffer.DEALT if plan.balances else Buffer.RAW)
    for other in _FED_BY[kind]:
        if plan.of_kind(other):
            yield from _reads(*other.record.writes)


def _by_key_or_part(operation: Operation, plan: Plan) -> Iterator[Access]:
    """Each row travels once in each direction.

    Part i of `rows` holds the keys that micro-batch i is the first to use, and part i of `grads`
    those that it is the last to use. `early` takes the keys that it selects out of the first part
    of `rows`, and `late` those that it selects out of the last part of `grads`.
    """
    shared = {Kind.EARLY: _EARLY_PART, Kind.LATE: plan.late_part}
    part = shared.get(operation.kind, operation.number or 0)
    own = range(part, part + 1)
    table = Access(Mode.READ, Buffer.TABLE, keys=operation.keys)
    cache = Access(Mode.READ, Buffer.CACHE, keys=operation.keys)
    match operation.kind:
        case Kind.RETRIEVE:
            yield from (table, replace(cache, mode=Mode.WRITE))
        case Kind.SYNC:
            yield from (replace(cache, batch=operation.source), replace(cache, mode=Mode.WRITE))
        case Kind.WRITEBACK:
            yield from (cache, replace(table, mode=Mode.WRITE))
        case Kind.EARLY | Kind.ROWS:
            yield from _working_rows(Mode.READ, operation, plan)
            yield from (Access(Mode.WRITE, x, parts=own) for x in (Buffer.OUTBOX, Buffer.ROWS))
        case Kind.DENSE:
            yield Access(Mode.READ, Buffer.ROWS, parts=range(_EARLY_PART, part + 1))
            yield Access(Mode.MODIFY, Buffer.GRADS, parts=range(part, plan.late_part + 1))
        case Kind.GRADIENTS | Kind.LATE:
            yield Access(Mode.READ, Buffer.GRADS, parts=own)
            yield Access(Mode.WRITE, Buffer.INBOX, parts=own, keys=operation.condition)
        case Kind.UPDATE:
            yield Access(Mode.READ, Buffer.INBOX, keys=operation.condition)
            yield from _working_rows(Mode.MODIFY, operation, plan)


def _working_rows(mode: Mode, operation: Operation, plan: Plan) -> Iterator[Access]:
    """Where the owner holds a batch's rows during its window."""
    if plan.tables.cached:
        yield Access(mode, Buffer.CACHE, keys=operation.keys)
    if plan.tables.resident:
        yield Access(mode, Buffer.RESIDENT, keys=operation.keys)
