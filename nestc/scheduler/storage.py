"""Chooses which tables live on the device. No choice changes the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rich.filesize import decimal

from nestc.cluster import GB
from nestc.workload import Workload
from nestc_dsl.program import Program, Store
from nestc_runtime.plan import Tables
from nestc_runtime.spec import TABLES_SHARE_OF_DEVICE, copies_on


class Storage(NamedTuple):
    store: Store  # "auto" is the device, with host memory to fall back on
    reason: str


def choose_storage(program: Program, workload: Workload, groups: int) -> dict[str, Storage]:
    """Of a program whose sharding is chosen. The smallest tables get the device's memory first."""
    cluster, shards = workload.cluster, {table.name: table.shard for table in program.tables}
    span = cluster.workers // copies_on(cluster.workers, groups)
    # Tables that lie whole count by their share too, since they are spread over the workers.
    sizes = {
        load.table.name: load.table_bytes / (1 if shards[load.table.name] == "replicated" else span)
        for load in workload.tables
    }
    room = TABLES_SHARE_OF_DEVICE * cluster.device_memory_gb * GB
    offered = f"the {decimal(int(room))} of a device that tables may take"
    room -= sum(sizes[table.name] for table in program.tables if table.store == "device")
    chosen = stated_storage(program)
    for table in sorted(program.tables, key=lambda table: sizes[table.name]):
        if table.name in chosen:
            continue
        if cluster.device == "cpu":
            chosen[table.name] = Storage("auto", "a CPU works on its tables in place")
            continue
        size = sizes[table.name]
        fits, room = size <= room, room - size
        reason = f"{decimal(int(size))} a worker {'fits' if fits else 'does not fit'} in {offered}"
        chosen[table.name] = Storage("auto" if fits else "memory", reason)
    return {table.name: chosen[table.name] for table in program.tables}


def stated_storage(program: Program) -> dict[str, Storage]:
    """Of the tables that leave the compiler no choice."""
    stated = {}
    for table in program.tables:
        if table.store != "auto":
            stated[table.name] = Storage(table.store, "the program sets `store`")
        elif table.rows is None:
            stated[table.name] = Storage("memory", "a dynamic table's index is the host's")
    return stated


def under_plan(
    storage: Mapping[str, Storage], program: Program, tables: Tables
) -> dict[str, Storage]:
    """A hand-written plan for one kind of tables decides for those that leave `store` open."""
    if tables is Tables.BOTH:
        return dict(storage)
    implied = Storage("device" if tables.resident else "memory", f"the plan has `tables {tables}`")
    return dict(storage) | {t.name: implied for t in program.tables if t.store == "auto" and t.rows}


def with_storage(program: Program, storage: Mapping[str, Storage]) -> Program:
    stores = ((table, storage[table.name].store) for table in program.tables)
    tables = (table if table.store == x else replace(table, store=x) for table, x in stores)
    return replace(program, tables=tuple(tables))


def tables_for(storage: Mapping[str, Storage]) -> Tables:
    """A plan for both kinds is proved whichever of its tables fall back to host memory."""
    stores = {each.store for each in storage.values()}
    if stores.isdisjoint({"auto", "device"}):
        return Tables.CACHED
    return Tables.RESIDENT if stores == {"device"} else Tables.BOTH
