"""The kinds of operation that a plan may hold, with one record of what is known of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Buffer(StrEnum):
    """What operations share. Most are rings, in which batch t has slot t modulo their size."""

    RAW = "raw"  # the batch as the user gave it
    DEALT = "dealt"  # the samples of the global batch that this rank is dealt
    STAGED = "staged"  # cut into micro-batches, its keys de-duplicated on the device
    BATCH = "batch"  # its floats and lengths, on the device
    COUNTS = "counts"  # how many keys each rank will ask of this one, on their way to the host
    REQUESTS = "requests"  # the keys that all ranks ask of this one, and the global batch's size
    TRIAGED = "triaged"  # the same, with the rows that go early and the gradients that go late
    OWNED = "owned"  # those keys de-duplicated, with their places in the buffers below
    CACHE = "cache"  # the owner's rows for one batch: the dual buffer
    OUTBOX = "outbox"  # rows on their way to the ranks that asked
    ROWS = "rows"  # the rows that this rank's samples use
    GRADS = "grads"  # their gradients
    INBOX = "inbox"  # gradients that have reached the rows' owner
    MERGED = "merged"  # those of tables with several copies, summed over the copies
    PARTIALS = "partials"  # this rank's dense gradients and loss
    TOTALS = "totals"  # the same, summed over ranks

    SOURCE = "source"  # the user's iterator
    TABLE = "table"  # this rank's shard of the tables whose rows pass through the cache
    RESIDENT = "resident"  # its shard of those that stay on the device, and are used in place
    WEIGHTS = "weights"  # the dense model and its optimizer
    NETWORK = "network"  # the process group

    @property
    def is_ring(self) -> bool:
        return self not in _LASTING


_LASTING = (Buffer.SOURCE, Buffer.TABLE, Buffer.RESIDENT, Buffer.WEIGHTS, Buffer.NETWORK)


class Work(StrEnum):
    """What an operation's time counts as, in the breakdown of a step."""

    USER = "user"  # the user's iterator and loop, which must run on the host
    LOOKUP = "lookup"
    EXCHANGE = "exchange"
    DENSE = "dense"
    UPDATE = "update"


class Kind(StrEnum):
    """What an operation does."""

    READ = "read"
    BALANCE = "balance"
    PREFETCH = "prefetch"
    H2D = "h2d"
    COUNT = "count"
    ROUTE = "route"
    TRIAGE = "triage"
    INDEX = "index"
    RETRIEVE = "retrieve"
    SYNC = "sync"
    EARLY = "early"
    ROWS = "rows"
    DENSE = "dense"
    GRADIENTS = "gradients"
    LATE = "late"
    MERGE = "merge"
    NORM = "norm"
    ALLREDUCE = "allreduce"
    UPDATE = "update"
    STEP = "step"
    WRITEBACK = "writeback"
    YIELD = "yield"

    @property
    def record(self) -> "Record":
        return _RECORDS[self]

    @property
    def per_micro_batch(self) -> bool:
        return self.record.per_micro_batch

    @property
    def copies_rows(self) -> bool:
        """Whether it moves rows between the table and the cache."""
        return self in ROW_COPIES


ROW_COPIES = (Kind.RETRIEVE, Kind.SYNC, Kind.WRITEBACK)


@dataclass(frozen=True, kw_only=True)
class Record:
    """`effects.accesses` adds the buffers that depend on an operation's keys, part or plan."""

    work: Work
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...] = ()
    modifies: tuple[Buffer, ...] = ()  # the network, if it is a collective
    feeds: tuple[Kind, ...] = ()  # in a plan that has it, these also read what it writes
    # Keys are looked up in other batches well before these operations select by them.
    selects_for: tuple[Kind, ...] = ()
    per_micro_batch: bool = False
    optional: bool = False  # whether a plan may lack it; some programs need a `merge` or a `norm`
    training_only: bool = False  # other passes skip it, so that they change no row
    in_window: bool = False  # whether it lies between reading the weights and changing them
    # By which batches it may select keys. Later ones can only decide when a row is updated.
    selects_by: Literal["earlier", "other"] | None = None
    format: int = 1  # the first format of plans that has it


_NETWORK = (Buffer.NETWORK,)
_OWNED = (Buffer.OWNED,)
_RECORDS: Mapping[Kind, Record] = {
    Kind.READ: Record(work=Work.USER, reads=(), writes=(Buffer.RAW,), modifies=(Buffer.SOURCE,)),
    Kind.BALANCE: Record(
        work=Work.LOOKUP,
        reads=(Buffer.RAW,),
        writes=(Buffer.DEALT,),
        modifies=_NETWORK,
        optional=True,
    ),
    Kind.PREFETCH: Record(work=Work.LOOKUP, reads=(), writes=(Buffer.STAGED,)),
    Kind.H2D: Record(work=Work.LOOKUP, reads=(Buffer.STAGED,), writes=(Buffer.BATCH,)),
    Kind.COUNT: Record(
        work=Work.LOOKUP,
        reads=(Buffer.STAGED,),
        writes=(Buffer.COUNTS,),
        modifies=_NETWORK,
        feeds=(Kind.ROUTE,),
        optional=True,
        format=2,
    ),
    Kind.ROUTE: Record(
        work=Work.LOOKUP, reads=(Buffer.STAGED,), writes=(Buffer.REQUESTS,), modifies=_NETWORK
    ),
    Kind.TRIAGE: Record(
        work=Work.LOOKUP,
        reads=(Buffer.REQUESTS,),
        writes=(Buffer.TRIAGED,),
        modifies=_NETWORK,
        feeds=(Kind.INDEX,),
        selects_for=(Kind.EARLY, Kind.LATE),
        optional=True,
    ),
    Kind.INDEX: Record(
        work=Work.LOOKUP,
        reads=(Buffer.REQUESTS,),
        writes=_OWNED,
        selects_for=(*ROW_COPIES, Kind.UPDATE),
    ),
    Kind.RETRIEVE: Record(work=Work.LOOKUP, reads=_OWNED, selects_by="earlier"),
    Kind.SYNC: Record(work=Work.LOOKUP, reads=_OWNED, selects_by="earlier"),
    Kind.EARLY: Record(
        work=Work.EXCHANGE, reads=_OWNED, modifies=_NETWORK, optional=True, selects_by="earlier"
    ),
    Kind.ROWS: Record(work=Work.EXCHANGE, reads=_OWNED, modifies=_NETWORK, per_micro_batch=True),
    Kind.DENSE: Record(
        work=Work.DENSE,
        reads=(Buffer.BATCH, Buffer.REQUESTS, Buffer.OWNED, Buffer.WEIGHTS),
        modifies=(Buffer.PARTIALS,),
        per_micro_batch=True,
        in_window=True,
    ),
    Kind.GRADIENTS: Record(
        work=Work.EXCHANGE,
        reads=_OWNED,
        modifies=_NETWORK,
        per_micro_batch=True,
        training_only=True,
        in_window=True,
    ),
    Kind.LATE: Record(
        work=Work.EXCHANGE,
        reads=_OWNED,
        modifies=_NETWORK,
        optional=True,
        training_only=True,
        in_window=True,
        selects_by="other",
    ),
    Kind.MERGE: Record(
        work=Work.EXCHANGE,
        reads=(Buffer.OWNED, Buffer.INBOX),
        writes=(Buffer.MERGED,),
        modifies=_NETWORK,
        feeds=(Kind.NORM, Kind.UPDATE),
        optional=True,
        training_only=True,
        in_window=True,
    ),
    Kind.NORM: Record(
        work=Work.UPDATE,
        reads=(Buffer.OWNED, Buffer.INBOX),
        modifies=(Buffer.PARTIALS,),
        optional=True,
        training_only=True,
        in_window=True,
    ),
    Kind.ALLREDUCE: Record(
        work=Work.EXCHANGE,
        reads=(Buffer.PARTIALS,),
        writes=(Buffer.TOTALS,),
        modifies=_NETWORK,
        in_window=True,
    ),
    Kind.UPDATE: Record(
        work=Work.UPDATE,
        reads=(Buffer.OWNED, Buffer.TOTALS),
        training_only=True,
        in_window=True,
        selects_by="other",
    ),
    Kind.STEP: Record(
        work=Work.UPDATE,
        reads=(Buffer.TOTALS,),
        modifies=(Buffer.WEIGHTS,),
        training_only=True,
        in_window=True,
    ),
    Kind.WRITEBACK: Record(
        work=Work.LOOKUP, reads=_OWNED, training_only=True, selects_by="earlier"
    ),
    Kind.YIELD: Record(work=Work.USER, reads=(Buffer.TOTALS,)),
}
