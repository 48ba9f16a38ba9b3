"""The few shardings of a whole program that are worth simulating, out of 6 ** tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nestc.scheduler import Settings, unordered_plan
from nestc.scheduler.sharding import WAYS, OpenWays, Way
from nestc.simulator.stages import Stages
from nestc.workload import DenseSize, TableLoad, Workload

Sharding = Mapping[str, Way]

_PLAIN_LOOP = unordered_plan(Settings("", lookahead=0, replicates=True))


def shardings(allowed: Mapping[str, OpenWays], workload: Workload) -> list[Sharding]:
    """All tables alike, as far as each may be, for each way. Then each in its own cheapest way.

    Tables that are sharded alike share their kernels' launches, so either kind can win.
    """
    kinds = set(allowed.values())
    nearest = ({kind: kind.nearest(way) for kind in kinds} for way in WAYS)
    alike = [{name: ways[kind] for name, kind in allowed.items()} for ways in nearest]
    found = [*alike, *_cheapest(allowed, workload)]
    return list({tuple(map(each.get, allowed)): each for each in found}.values())


def _cheapest(allowed: Mapping[str, OpenWays], workload: Workload) -> Iterator[Sharding]:
    """With whole tables, and without: too few of those leave most workers idle."""
    similar = defaultdict(list)
    for load in workload.tables:
        size = (load.table.rows or 0).bit_length(), int(load.ids).bit_length()
        similar[allowed[load.table.name], id(load.group), size].append(load)
    if len(similar) < 2:
        return
    # A collective's start is shared by all tables, so here only its bytes count.
    priced = replace(workload, cluster=replace(workload.cluster, latency_us=0, message_us=0))
    with_whole: dict[str, Way] = {}
    without: dict[str, Way] = {}
    for (kind, *_), loads in similar.items():
        ranked = list(kind.ways)
        if len(ranked) > 1:
            ranked.sort(key=lambda way: _table_ms(loads[0], way, priced))
        spread = next((way for way in ranked if way.shard != "table"), ranked[0])
        with_whole |= {load.table.name: ranked[0] for load in loads}
        without |= {load.table.name: spread for load in loads}
    yield from (without, with_whole)


def _table_ms(load: TableLoad, way: Way, workload: Workload) -> float:
    """The work and the wire's time of a plain loop, with one such table for each worker."""
    own = replace(load, group=replace(load.group, **way._asdict()), is_elsewhere=False)
    others = replace(own, is_elsewhere=own.is_whole, count=own.span - 1)
    loads = [replace(x, count=x.count * own.copies) for x in (own, others) if x.count]
    costs = Stages(_PLAIN_LOOP, workload, DenseSize(), loads).costs().values()
    return sum(cost.local_ms + cost.transfer.ms for cost in costs)
