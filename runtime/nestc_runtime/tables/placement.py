"""Which rank owns each row.

A group's tables are laid end to end, each padded to a multiple of the ranks, and a row's place in
that is its key. Every block of as many keys as ranks has one key on each rank, so a rank stores
one row for each block and needs no index. Each block is turned by a hash of its number, so that
ids with a common factor still spread evenly.
"""

from collections.abc import Sequence

import numpy as np

from nestc_runtime.arrays import Ints
from nestc_runtime.batches.lists import Lists
from nestc_runtime.spec import Group
from nestc_runtime.tables.jit import host_kernel
from nestc_runtime.tables.keys import mix


class Placement:
    def __init__(self, groups: Sequence[Group], ranks: int) -> None:
        self.ranks = ranks
        self.widths = np.array([group.dim for group in groups], np.int64)
        self.group_of: dict[str, int] = {}
        self.local_rows: dict[str, range] = {}
        """Where each rank keeps its part of a table, within the group."""
        self.group_rows: list[int] = []
        for number, group in enumerate(groups):
            stop = 0
            for table in group.tables:
                first, stop = stop, stop + -(-table.rows // ranks)
                self.group_of[table.name], self.local_rows[table.name] = number, range(first, stop)
            self.group_rows.append(stop)

    def keys(self, table: str, ids: Ints) -> Ints:
        return ids + self.local_rows[table].start * self.ranks

    def unique_keys(self, table: str, ids: Lists) -> Lists:
        """Keys that differ between groups too."""
        keys = self.keys(table, ids.values) * len(self.widths) + self.group_of[table]
        return Lists(keys, ids.lengths)

    def locate(self, keys: Ints) -> tuple[Ints, Ints]:
        """Each key's owner, and its row there."""
        blocks, places = np.divmod(keys, self.ranks)
        return (places + _turns(blocks, self.ranks)) % self.ranks, blocks

    def ids(self, table: str, rank: int, blocks: Ints) -> Ints:
        """The ids of some of a rank's rows. A table's last may be padding, past its end."""
        places = (rank - _turns(blocks, self.ranks)) % self.ranks
        return (blocks - self.local_rows[table].start) * self.ranks + places


@host_kernel
def _turns(blocks: Ints, ranks: int) -> Ints:
    turns = np.empty_like(blocks)
    for place in range(len(blocks)):
        turns[place] = (mix(blocks[place]) >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)
    return turns
