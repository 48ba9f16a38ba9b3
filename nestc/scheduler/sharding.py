"""Chooses where each table lies and what its owners send. No choice changes the result.

Each way is priced at the time that the busiest worker spends on the table in a step.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nestc.cluster import GB, Cluster
from nestc.traffic import Popularity, zipf
from nestc_codegen.passes import slices
from nestc_dsl.program import Program, Send, Shard, Table
from nestc_runtime.spec import copies_on

REQUEST_BYTES, KEY_BYTES = 12, 4
DYNAMIC_ROWS = 10**8  # how many ids a dynamic table is taken to draw from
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
    bytes_asked: float  # of the vectors that a worker looks up in a step
    remark: str  # why the other ways were not open


@dataclass(frozen=True)
class Demand:
    """What one worker's share of a training batch asks of a table."""

    popularity: Popularity
    bags: Sequence[tuple[float, float]]  # for each lookup: how many bags, and their length

    @property
    def uses(self) -> float:
        return sum(count * length for count, length in self.bags)

    def vectors(self, way: Way, span: int) -> float:
        """How many it asks for, of owners that number `span`."""
        if way.send == "rows":
            return self.popularity.distinct(self.uses)
        owners = span if way.shard == "rows" else 1
        return sum(n * owners * (1 - (1 - 1 / owners) ** length) for n, length in self.bags)


def choose_sharding(program: Program, cluster: Cluster) -> dict[str, Choice]:
    demands = demands_of(program, cluster)
    unpooled = {x.table for part in slices(program) for x in part.needs.lookups if not x.pooled}
    span = cluster.workers // copies_on(cluster.workers, program.schedule.groups)

    def choose(whole: int, replicated: int) -> dict[str, Choice]:
        prices = _Prices(cluster, span, whole, replicated)
        return {t.name: _choose(t, demands[t.name], t.name in unpooled, prices) for t in tables}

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


def demands_of(program: Program, cluster: Cluster) -> dict[str, Demand]:
    samples = program.train.batch / cluster.workers
    lists = {i.name: i.size * cluster.list_fill for i in program.inputs if i.kind == "ids"}
    bags = defaultdict(list)
    for lookup in slices(program)[0].needs.lookups:
        length = 1 if lookup.ids.last else max(lists.get(lookup.ids.input, 1), 1)
        bags[lookup.table].append((samples, length) if lookup.pooled else (samples * length, 1))
    return {
        table.name: Demand(zipf(table.rows or DYNAMIC_ROWS, cluster.skew), bags[table.name])
        for table in program.tables
    }


@dataclass(frozen=True)
class _Prices:
    cluster: Cluster
    span: int  # the workers of one copy
    whole: int  # how many tables lie whole on one of them,
    replicated: int  # and how many on every worker

    def seconds(self, table: Table, demand: Demand, way: Way) -> float:
        cluster, row_bytes = self.cluster, 4 * table.dim
        span = 1 if way.shard == "replicated" else self.span
        vectors = demand.vectors(way, span)
        keys = demand.uses if way.send == "sums" else vectors
        sent = vectors * (2 * row_bytes + REQUEST_BYTES) + keys * KEY_BYTES
        held = demand.popularity.distinct(demand.uses * cluster.workers) / span
        seconds = sent * _seconds_a_byte(span, cluster)
        seconds += 2 * held * row_bytes / (cluster.host_memory_gb_s * GB)
        if (copies := cluster.workers // span) > 1:
            merged = held * (2 * row_bytes + copies * KEY_BYTES)
            seconds += merged * _seconds_a_byte(cluster.workers, cluster)
        if way.shard == "replicated":
            return seconds + COPY_ROUNDS * cluster.latency_us * 1e-6 / max(self.replicated, 1)
        # The busiest owner has a whole number of tables, or of rows.
        pieces = max(self.whole if way.shard == "table" else table.rows or DYNAMIC_ROWS, 1)
        return seconds * math.ceil(pieces / span) * span / pieces

    def fits_whole(self, table: Table) -> bool:
        cluster = self.cluster
        on_host = cluster.host_memory_gb / cluster.workers_per_host
        room = (cluster.device_memory_gb if table.store == "device" else on_host) * GB
        return table.rows is not None and 4 * table.rows * table.dim <= MEMORY_SHARE * room


def _choose(table: Table, demand: Demand, unpooled: bool, prices: _Prices) -> Choice:
    ways, remarks = list(WAYS), []
    for allowed, remark in _limits(table, unpooled, prices):
        ways = [way for way in ways if way in allowed]
        remarks.append(remark)
    seconds = {way: prices.seconds(table, demand, way) for way in ways}
    best = ways[0]
    for way in ways:
        if seconds[way] < MARGIN * seconds[best]:
            best = way
    asked = 4 * table.dim * demand.vectors(best, prices.span)
    return Choice(best, seconds, asked, "; ".join(remarks))


def _limits(table: Table, unpooled: bool, prices: _Prices) -> Iterator[tuple[list[Way], str]]:
    if table.shard is not None:
        yield [way for way in WAYS if way.shard == table.shard], "the program sets `shard`"
    elif not prices.fits_whole(table):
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
