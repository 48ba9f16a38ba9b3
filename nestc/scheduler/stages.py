"""The work of one batch, in the order of a plain loop, and how far ahead each stage runs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nestc.scheduler.settings import Settings
from nestc_runtime.plan import HOST, Keys, Kind, Operation, Plan

# One stream for each resource, so that stages which need different ones overlap.
_STREAMS = {
    HOST: (Kind.READ, Kind.YIELD),
    "prepare": (Kind.PREFETCH,),
    "copy": (Kind.H2D,),
    "comm": (
        *(Kind.BALANCE, Kind.COUNT, Kind.ROUTE, Kind.TRIAGE, Kind.EARLY),
        *(Kind.ROWS, Kind.GRADIENTS, Kind.LATE, Kind.MERGE, Kind.ALLREDUCE),
    ),
    "store": (Kind.INDEX, Kind.RETRIEVE, Kind.WRITEBACK),
    "sparse": (Kind.SYNC, Kind.NORM, Kind.UPDATE),
    "compute": (Kind.DENSE, Kind.STEP),
}
_STREAM_OF = {kind: stream for stream, kinds in _STREAMS.items() for kind in kinds}


def unordered_plan(settings: Settings) -> Plan:
    """The operations, with no slots or waits yet. It can be priced, but not run."""
    return Plan(
        settings.name,
        settings.micro_batches,
        stages(settings),
        cluster=settings.cluster,
        staleness=settings.staleness,
        tables=settings.tables,
    )


def stages(settings: Settings) -> tuple[Operation, ...]:
    return tuple(
        replace(operation, stream=_stream(operation.kind, settings))
        for operation in (*_dual_buffer(settings), *_frozen_window(settings), *_finish(settings))
        if settings.tables.cached or not operation.kind.copies_rows
    )


def _stream(kind: Kind, settings: Settings) -> str:
    """With no lookahead, stages run one after another; only micro-batches' exchanges overlap."""
    stream = _STREAM_OF[kind]
    if settings.keys_fill_the_tail:
        return stream if stream in (HOST, "comm") else "compute"
    overlaps = kind.per_micro_batch and settings.micro_batches > 1
    pipelined = settings.lookahead or settings.staleness
    return stream if pipelined or overlaps or stream == HOST else "compute"


def _dual_buffer(settings: Settings) -> Iterator[Operation]:
    """Rows are fetched `depth` batches ahead. One changed since then comes from a cache."""
    depth = settings.lookahead + settings.staleness
    # Counts go two steps before their keys, so they have arrived once the host has heard a verdict.
    intake = [Kind.READ, *[Kind.BALANCE] * settings.balance, Kind.PREFETCH]
    intake += [*[Kind.COUNT] * bool(depth), Kind.H2D, Kind.ROUTE]
    intake += [Kind.TRIAGE] * settings.early_rows
    for place, kind in enumerate(intake):  # each a step ahead of the next
        yield Operation(kind, lead=depth + len(intake) - place if depth else 0)
    synced = range(settings.staleness + 1, depth + 1)
    yield Operation(Kind.INDEX, lead=depth)
    yield Operation(Kind.RETRIEVE, lead=depth, condition=_unless_in(synced))
    yield from _syncs(synced, _rows_lead(settings))


def _frozen_window(settings: Settings) -> Iterator[Operation]:
    """All rows are asked for at once, so the link is busy while the first micro-batch computes."""
    numbers = range(settings.micro_batches)
    if settings.early_rows:
        yield Operation(Kind.EARLY, lead=1, condition=_unless_in([1]))
    yield from (Operation(Kind.ROWS, number, _rows_lead(settings)) for number in numbers)
    for number in numbers:
        yield Operation(Kind.DENSE, number)
        # Going first lets the dense step, and the host, overlap the last and largest exchange.
        if number == numbers[-1] and not settings.clips:
            yield Operation(Kind.ALLREDUCE)
        yield Operation(Kind.GRADIENTS, number)
    if settings.merges:
        yield Operation(Kind.MERGE)
    if settings.clips:
        yield from (Operation(Kind.NORM), Operation(Kind.ALLREDUCE))


def _finish(settings: Settings) -> Iterator[Operation]:
    # The updates that a stale read skipped must still be under this one.
    yield from _syncs(range(1, settings.staleness + 1), lead=0)
    yield Operation(Kind.STEP)
    if settings.late_gradients:  # the next batch waits only for the rows that it uses
        yield Operation(Kind.UPDATE, condition=Keys(used=frozenset({1})))
        yield Operation(Kind.LATE, condition=_unless_in([-1]))
        yield Operation(Kind.UPDATE, condition=_unless_in([-1]), primes=1)
    else:
        yield Operation(Kind.UPDATE)
    yield Operation(Kind.WRITEBACK)
    # The host waits for a step's verdict only once the device has the next dense pass to work on.
    yield Operation(Kind.YIELD, lead=-1 if settings.lookahead or settings.staleness else 0)


def _rows_lead(settings: Settings) -> int:
    """The next batch's rows are issued before the yield, and travel while the user's loop runs."""
    return max(settings.staleness, min(settings.lookahead, 1))


def _syncs(distances: range, lead: int) -> Iterator[Operation]:
    """Each key comes from the newest of these batches that uses it."""
    for distance in reversed(distances):
        newer = range(distances.start, distance)
        yield Operation(Kind.SYNC, distance, lead, condition=_unless_in(newer))


def _unless_in(distances: Iterable[int]) -> Keys:
    return Keys(unused=frozenset(-distance for distance in distances))
