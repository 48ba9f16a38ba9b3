"""The ways to shard a table: where it lies, and what its owners send. None changes the result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from nestc.cluster import GB, Cluster
from nestc.workload import TableLoad, Workload
from nestc_dsl.program import Program, Send, Shard, Table

MEMORY_SHARE = 0.1  # of a worker's memory: the most that a table may take to lie there whole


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
"""From the plainest on."""


class Choice(NamedTuple):
    way: Way
    reason: str  # as `nestc compile` shows it


class OpenWays(NamedTuple):
    ways: tuple[Way, ...]
    remarks: tuple[str, ...]  # why the others are not open

    def nearest(self, wanted: Way) -> Way:
        return min(self.ways, key=lambda way: (way.shard != wanted.shard, way.send != wanted.send))


def open_ways(program: Program, workload: Workload) -> dict[str, OpenWays]:
    """The ways that each table may have."""
    loads = {load.table.name: load for load in workload.tables}
    passes = workload.spec.passes.values()
    unpooled = {lookup.table for needs in passes for lookup in needs.lookups if not lookup.pooled}
    found = {}
    for table in program.tables:
        fits_whole = _fits_whole(loads[table.name], workload.cluster)
        limits = list(_limits(table, table.name in unpooled, fits_whole))
        ways = tuple(x for x in WAYS if all(getattr(x, key) == value for key, value, _ in limits))
        found[table.name] = OpenWays(ways, tuple(remark for *_, remark in limits))
    return found


def with_sharding(program: Program, ways: Mapping[str, Way]) -> Program:
    tables = (replace(table, **ways[table.name]._asdict()) for table in program.tables)
    return replace(program, tables=tuple(tables))


def _fits_whole(load: TableLoad, cluster: Cluster) -> bool:
    on_device = load.group.store == "device" and cluster.device != "cpu"
    on_host = cluster.host_memory_gb / cluster.workers_per_host
    room = (cluster.device_memory_gb if on_device else on_host) * GB
    return load.table.rows is not None and load.table_bytes <= MEMORY_SHARE * room


def _limits(table: Table, unpooled: bool, fits_whole: bool) -> Iterator[tuple[str, str, str]]:
    """An option, the one value that it can have, and why."""
    if table.shard is not None:
        yield "shard", table.shard, "the program sets `shard`"
    elif not fits_whole:
        yield "shard", "rows", "too large to lie whole on a worker"
    if unpooled:
        yield "send", "rows", "an unpooled use needs rows"
    elif table.send is not None:
        yield "send", table.send, "the program sets `send`"
