"""Which vectors a rank asks for, so that it can add up its bags of keys."""

from typing import NamedTuple

import numpy as np

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.keys import counting_sort, deduplicate
from nestc_runtime.tables.placement import Placement


class Vectors(NamedTuple):
    owners: Ints
    rows: Lists  # each vector is the sum of these rows of its owner's
    bags: Lists  # and each bag the sum of these vectors


def vectors_for(bags: Lists, group: int, placement: Placement) -> Vectors:
    """Each distinct row once or, if the group sends sums, each owner's part of each bag."""
    if placement.groups[group].send == "rows":
        distinct, places = deduplicate(bags.values)
        owners, rows = placement.locate(group, distinct.keys)
        return Vectors(owners, Lists(rows, np.ones_like(rows)), Lists(places, bags.lengths))
    owners, rows = placement.locate(group, bags.values)
    if placement.groups[group].shard != "rows":  # a bag then has one owner
        filled = bags.lengths > 0
        parts = Lists(np.arange(np.count_nonzero(filled)), filled.astype(np.int64))
        return Vectors(owners[bags.starts[:-1][filled]], Lists(rows, bags.lengths[filled]), parts)
    owners, vector_of_use, counts = _split_by_owner(owners, bags.lengths, placement.ranks)
    rows, starts = counting_sort(vector_of_use, rows, len(owners))
    return Vectors(owners, Lists(rows, np.diff(starts)), Lists(np.arange(len(owners)), counts))


@host_kernel
def _split_by_owner(owners: Ints, lengths: Ints, ranks: int) -> tuple[Ints, Ints, Ints]:
    """Numbers the parts of all bags. Gives each part's owner, each use's part, each bag's count."""
    part_owners, part_of_use = np.empty_like(owners), np.empty_like(owners)
    counts, latest_part = np.empty_like(lengths), np.full(ranks, -1, np.int64)
    use = parts = 0
    for bag in range(len(lengths)):
        first_part = parts
        for _ in range(lengths[bag]):
            owner = np.uint64(owners[use])
            if latest_part[owner] < first_part:
                latest_part[owner], part_owners[parts] = parts, owner
                parts += 1
            part_of_use[use] = latest_part[owner]
            use += 1
        counts[bag] = parts - first_part
    return part_owners[:parts], part_of_use, counts
