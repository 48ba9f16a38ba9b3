"""Chooses where each table lies and what its owners send. No choice changes the result.

Each way is priced at the time that the busiest worker spends on the table in a step.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from nestc.cluster import GB, Cluster
from nestc.workload import DYNAMIC_ROWS, KEY_BYTES, REQUEST_BYTES, TableLoad, Workload
from nestc_codegen.lower import lower
from nestc_dsl.program import Program, Send, Shard, Table
from nestc_runtime.plan import Keys

MEMORY_SHARE = 0.1  # of a worker's memory: the most that a table may take to lie there whole
COPY_ROUNDS = 4  # the collectives that copies add to a step, whatever their number
MARGIN = 0.95  # estimates are rough, so a way must clearly beat the plainer ones before it


class Way(NamedTuple):
    shard: Shard
    send: Send

    def __str__(self) -> str:
        return f"shard = {self.shard}, send = {self.send}"


WAYS = (
    Way("rows", "rows"),
    Way("rows", "sums"),
    Way("table", "rows"),
    Way("table", "sums"),
    Way("replicated", "rows"),
    Way("replicated", "sums"),
)


@dataclass(frozen=True)
class Choice:
    way: Way
    seconds: Mapping[Way, float]  # of each way that was open
    wire_seconds: float  # for a step's vectors and their gradients, as far as samples decide them
    remark: str  # why the other ways were not open

    @property
    def reason(self) -> str:
        """Why this way was chosen, as `nestc compile` shows it."""
        reason = f"about {_time(self.seconds[self.way])} a step"
        if others := [way for way in self.seconds if way != self.way]:
            rival = min(others, key=self.seconds.__getitem__)
            reason += f", against {_time(self.seconds[rival])} with {rival}"
        return f"{reason}; {self.remark}" if self.remark else reason


def choose_sharding(program: Program, cluster: Cluster) -> dict[str, Choice]:
    spec = lower(program)
    workload = Workload(spec, cluster, program.train.batch / cluster.workers)
    loads = {load.table.name: load for load in workload.tables}
    unpooled = {x.table for needs in spec.passes.values() for x in needs.lookups if not x.pooled}

    def choose(whole: int, replicated: int) -> dict[str, Choice]:
        prices = _Prices(cluster, whole, replicated)
        return {t.name: _choose(t, loads[t.name], t.name in unpooled, prices) for t in tables}

    # Whole tables balance better, and copies cost less each, the more of them there are. So start
    # from the most, and price again with those that remain until the count stands.
    tables, counts = program.tables, (len(program.tables),) * 2
    while True:
        choices = choose(*counts)
        shards = [choice.way.shard for choice in choices.values()]
        found = min(shards.count("table"), counts[0]), min(shards.count("replicated"), counts[1])
        if found == counts:
            return choices
        counts = found


def with_sharding(program: Program, choices: Mapping[str, Choice]) -> Program:
    tables = (replace(table, **choices[table.name].way._asdict()) for table in program.tables)
    return replace(program, tables=tuple(tables))


@dataclass(frozen=True)
class _Prices:
    cluster: Cluster
    whole: int  # how many tables lie whole on one worker of each copy,
    replicated: int  # and how many on every worker

    def seconds(self, load: TableLoad) -> float:
        cluster, span = self.cluster, load.span
        vectors = load.asked(Keys())
        sent = vectors * (2 * load.vector_bytes + REQUEST_BYTES) + load.keys_asked * KEY_BYTES
        held = load.owned(Keys()) / (span if load.is_whole else 1)  # on the average worker
        seconds = sent * _seconds_a_byte(span, cluster)
        seconds += 2 * held * load.row_bytes / (cluster.host_memory_gb_s * GB)
        if load.copies > 1:
            merged = held * (2 * load.vector_bytes + load.copies * KEY_BYTES)
            seconds += merged * _seconds_a_byte(cluster.workers, cluster)
        if load.group.shard == "replicated":
            return seconds + COPY_ROUNDS * cluster.latency_us * 1e-6 / max(self.replicated, 1)
        # The busiest owner has a whole number of tables, or of rows.
        pieces = max(self.whole if load.is_whole else load.table.rows or DYNAMIC_ROWS, 1)
        return seconds * math.ceil(pieces / span) * span / pieces

    def fits_whole(self, load: TableLoad) -> bool:
        cluster, rows = self.cluster, load.table.rows
        on_host = cluster.host_memory_gb / cluster.workers_per_host
        room = (cluster.device_memory_gb if load.group.store == "device" else on_host) * GB
        return rows is not None and rows * load.row_bytes <= MEMORY_SHARE * room


def _choose(table: Table, load: TableLoad, unpooled: bool, prices: _Prices) -> Choice:
    ways, remarks = list(WAYS), []
    for allowed, remark in _limits(table, unpooled, prices.fits_whole(load)):
        ways = [way for way in ways if way in allowed]
        remarks.append(remark)
    loads = {
        way: replace(load, group=replace(load.group, **way._asdict()), is_elsewhere=False)
        for way in ways
    }
    seconds = {way: prices.seconds(loads[way]) for way in ways}
    best = ways[0]
    for way in ways:
        if seconds[way] < MARGIN * seconds[best]:
            best = way
    asked = load.vector_bytes * replace(loads[best], negatives=0).asked(Keys())
    wire = 2 * asked * _seconds_a_byte(loads[best].span, prices.cluster)
    return Choice(best, seconds, wire, "; ".join(remarks))


def _limits(table: Table, unpooled: bool, fits_whole: bool) -> Iterator[tuple[list[Way], str]]:
    if table.shard is not None:
        yield [way for way in WAYS if way.shard == table.shard], "the program sets `shard`"
    elif not fits_whole:
        yield [way for way in WAYS if way.shard == "rows"], "too large to lie whole on a worker"
    if unpooled:
        yield [way for way in WAYS if way.send == "rows"], "an unpooled use needs rows"
    elif table.send is not None:
        yield [way for way in WAYS if way.send == table.send], "the program sets `send`"


def _seconds_a_byte(workers: int, cluster: Cluster) -> float:
    """Of an all-to-all among so many neighbours. What a worker sends itself is free."""
    near = min(workers, cluster.workers_per_host)
    by_link = (near - 1) / cluster.intra_host_gb_s, (workers - near) / cluster.inter_host_gb_s
    return max(by_link) / workers / GB


def _time(seconds: float) -> str:
    microseconds = float(f"{seconds * 1e6:.2g}")
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{microseconds:g} µs"
