"""What each operation touches.

The prover reasons from this one table, and the executor hands an operation these buffers and no
others. A plan cannot declare effects of its own, so it cannot declare false ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from nestc_runtime.plan.model import ROW_COPIES, Buffer, Keys, Kind, Operation, Plan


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


def accesses(operation: Operation, plan: Plan) -> tuple[Access, ...]:
    """Everything that the operation may read or change."""
    if operation.kind.copies_rows or operation.kind is Kind.UPDATE:
        return tuple(_row_accesses(operation, plan))
    if operation.kind.per_micro_batch:
        return tuple(_micro_batch_accesses(operation, plan))
    if operation.kind is Kind.PREFETCH:
        return (*_reads(Buffer.DEALT if plan.balances else Buffer.RAW), _writes(Buffer.STAGED))
    if operation.kind is Kind.LATE:
        return tuple(_sending_gradients(operation, plan.late_part))
    if operation.kind is Kind.EARLY:
        return tuple(_sending_rows(operation, plan, _EARLY_PART))
    return (*_WHOLE_BATCH[operation.kind], *_because_of_others(operation.kind, plan))


def _reads(*buffers: Buffer) -> tuple[Access, ...]:
    return tuple(Access(Mode.READ, buffer) for buffer in buffers)


def _writes(buffer: Buffer, parts: range | None = None) -> Access:
    return Access(Mode.WRITE, buffer, parts=parts)


_COLLECTIVE = Access(Mode.MODIFY, Buffer.NETWORK)
_ADDS_TO_PARTIALS = Access(Mode.MODIFY, Buffer.PARTIALS)

_EARLY_PART = -1
# Keys are looked up in other batches well before the operations that select by them.
_SELECTS_FOR = {Kind.TRIAGE: (Kind.EARLY, Kind.LATE), Kind.INDEX: (*ROW_COPIES, Kind.UPDATE)}

_WHOLE_BATCH = {
    Kind.READ: (Access(Mode.MODIFY, Buffer.SOURCE), _writes(Buffer.RAW)),
    Kind.BALANCE: (*_reads(Buffer.RAW), _writes(Buffer.DEALT), _COLLECTIVE),
    Kind.H2D: (*_reads(Buffer.STAGED), _writes(Buffer.BATCH)),
    Kind.ROUTE: (*_reads(Buffer.STAGED), _writes(Buffer.REQUESTS), _COLLECTIVE),
    Kind.TRIAGE: (*_reads(Buffer.REQUESTS), _writes(Buffer.TRIAGED), _COLLECTIVE),
    Kind.INDEX: (*_reads(Buffer.REQUESTS), _writes(Buffer.OWNED)),
    Kind.MERGE: (*_reads(Buffer.OWNED, Buffer.INBOX), _writes(Buffer.MERGED), _COLLECTIVE),
    Kind.NORM: (*_reads(Buffer.OWNED, Buffer.INBOX), _ADDS_TO_PARTIALS),
    Kind.ALLREDUCE: (*_reads(Buffer.PARTIALS), _writes(Buffer.TOTALS), _COLLECTIVE),
    Kind.STEP: (*_reads(Buffer.TOTALS), Access(Mode.MODIFY, Buffer.WEIGHTS)),
    Kind.YIELD: _reads(Buffer.TOTALS),
}


def _because_of_others(kind: Kind, plan: Plan) -> Iterator[Access]:
    """What other operations of the plan add to the work of this one."""
    if kind in _SELECTS_FOR:
        for batch in plan.consulted_by(*_SELECTS_FOR[kind]):
            yield Access(Mode.READ, Buffer.OWNED if batch < 0 else Buffer.REQUESTS, batch)
    if kind is Kind.INDEX and plan.of_kind(Kind.TRIAGE):
        yield from _reads(Buffer.TRIAGED)
    if kind in (Kind.NORM, Kind.UPDATE) and plan.of_kind(Kind.MERGE):
        yield from _reads(Buffer.MERGED)


def _sending_rows(operation: Operation, plan: Plan, part: int) -> Iterator[Access]:
    own = range(part, part + 1)
    yield from _reads(Buffer.OWNED)
    yield from _working_rows(Mode.READ, operation, plan)
    yield from (_writes(Buffer.OUTBOX, own), _writes(Buffer.ROWS, own), _COLLECTIVE)


def _sending_gradients(operation: Operation, part: int) -> Iterator[Access]:
    own = range(part, part + 1)
    yield from (*_reads(Buffer.OWNED), Access(Mode.READ, Buffer.GRADS, parts=own), _COLLECTIVE)
    yield Access(Mode.WRITE, Buffer.INBOX, parts=own, keys=operation.condition)


def _working_rows(mode: Mode, operation: Operation, plan: Plan) -> Iterator[Access]:
    """Where the owner holds a batch's rows during its window."""
    if plan.tables.cached:
        yield Access(mode, Buffer.CACHE, keys=operation.keys)
    if plan.tables.resident:
        yield Access(mode, Buffer.RESIDENT, keys=operation.keys)


def _row_accesses(operation: Operation, plan: Plan) -> Iterator[Access]:
    keys = operation.keys
    yield from _reads(Buffer.OWNED)
    table = Access(Mode.READ, Buffer.TABLE, keys=keys)
    cache = Access(Mode.READ, Buffer.CACHE, keys=keys)
    match operation.kind:
        case Kind.RETRIEVE:
            yield from (table, replace(cache, mode=Mode.WRITE))
        case Kind.SYNC:
            yield from (replace(cache, batch=operation.source), replace(cache, mode=Mode.WRITE))
        case Kind.WRITEBACK:
            yield from (cache, replace(table, mode=Mode.WRITE))
        case _:
            yield Access(Mode.READ, Buffer.INBOX, keys=operation.condition)
            yield from _reads(Buffer.TOTALS)
            yield from _because_of_others(operation.kind, plan)
            yield from _working_rows(Mode.MODIFY, operation, plan)


def _micro_batch_accesses(operation: Operation, plan: Plan) -> Iterator[Access]:
    """Each row travels once in each direction.

    Part i of `rows` holds the keys that micro-batch i is the first to use, and part i of `grads`
    those that it is the last to use. `early` takes the keys that it selects out of the first part
    of `rows`, and `late` those that it selects out of the last part of `grads`.
    """
    number = operation.number
    assert number is not None
    match operation.kind:
        case Kind.ROWS:
            yield from _sending_rows(operation, plan, number)
        case Kind.DENSE:
            yield from _reads(Buffer.BATCH, Buffer.REQUESTS, Buffer.OWNED, Buffer.WEIGHTS)
            yield Access(Mode.READ, Buffer.ROWS, parts=range(_EARLY_PART, number + 1))
            yield Access(Mode.MODIFY, Buffer.GRADS, parts=range(number, plan.late_part + 1))
            yield _ADDS_TO_PARTIALS
        case _:
            yield from _sending_gradients(operation, number)
