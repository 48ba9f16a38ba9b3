"""Which ranks hold each row. No choice here changes the result.

Consecutive ranks share one copy of a group's tables. Each of them lays its rows of those tables end
to end, and a key is a row's place in that, times the ranks of a copy, plus a remainder that says
which of them has it. So a rank needs no index of its rows.

- By rows, every block of as many ids as ranks has one on each rank. Each block is turned by a hash
  of its number, so that ids with a common factor still spread evenly.
- By table, all keys of a table have one remainder, and are not turned.
- A dynamic table's key is the id itself, and a hash of it picks the rank.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.keys import mix
from nestc_runtime.spec import Group, Spec, copies_on, whole_table_owners


@dataclass(frozen=True)
class _Keying:
    """An id's key is `id * stride + base`."""

    stride: int
    base: int


class Placement:
    """As one rank sees it."""

    def __init__(self, spec: Spec, ranks: int, rank: int) -> None:
        self.ranks, self.rank, self.groups = ranks, rank, spec.groups
        self.widths = np.array([group.dim for group in spec.groups], np.int64)
        self.gradient_widths = self.widths * np.array([not g.frozen for g in spec.groups], np.int64)
        self.group_of = {t.name: n for n, group in enumerate(spec.groups) for t in group.tables}
        span = ranks // copies_on(ranks, spec.copies)
        self._spans = [1 if group.shard == "replicated" else span for group in spec.groups]
        spans = enumerate(self._spans)
        self.copied = [n for n, among in spans if among < ranks and self.gradient_widths[n]]
        """The groups whose copies must be kept equal."""
        self._keyings: dict[str, _Keying] = {}
        self.local_rows: dict[str, range] = {}
        """Where this rank keeps its part of a table, within the group."""
        self._members = whole_table_owners(spec, ranks)
        filled = [self._lay_out(number) for number in range(len(spec.groups))]
        self.group_rows = [rows[self._own_member(number)] for number, rows in enumerate(filled)]
        self.has_short_rows = not any(map(_is_dynamic, spec.groups)) and all(
            max(rows.values()) < 2**31 for rows in filled
        )
        """Whether every rank's row numbers fit in 32 bits."""

    def replica_ranks(self, group: int) -> range:
        """The ranks that hold the same rows of a group as this one does, itself among them."""
        return range(self.rank % self._spans[group], self.ranks, self._spans[group])

    def is_first_copy(self, group: int) -> bool:
        """Where a row must count once, the first of its holders speaks for it."""
        return self.rank < self._spans[group]

    def keys(self, table: str, ids: Ints) -> Ints:
        keying = self._keyings[table]
        return (ids if keying.stride == 1 else ids * keying.stride) + keying.base

    def unique_keys(self, table: str, ids: Lists) -> Lists:
        """Keys that differ between groups too."""
        keys = self.keys(table, ids.values) * len(self.widths) + self.group_of[table]
        return Lists(keys, ids.lengths)

    def locate(self, group: int, keys: Ints) -> tuple[Ints, Ints]:
        """Each key's owner in this rank's copy, and its row there."""
        span = self._spans[group]
        first = self.rank - self.rank % span
        if not _is_dynamic(self.groups[group]):
            return _locate(keys, first, span, self.groups[group].shard == "rows")
        member = self._members.get(self.groups[group].tables[0].name)
        return first + (_turns(keys, span) if member is None else np.full_like(keys, member)), keys

    def ids(self, table: str, rows: Ints) -> Ints:
        """The ids of some of this rank's rows. A table's last may be padding, past its end."""
        group, keying = self.group_of[table], self._keyings[table]
        span = self._spans[group]
        turns = _turns(rows, span) if self.groups[group].shard == "rows" else 0
        return (rows * span + (self.rank - turns) % span - keying.base) // keying.stride

    def _own_member(self, group: int) -> int:
        """Tables that are split by rows fill all members of a copy alike, so one stands for all."""
        return self.rank % self._spans[group] if self.groups[group].shard == "table" else 0

    def _lay_out(self, group: int) -> Counter[int]:
        """Returns how many rows of the group each member of a copy holds."""
        span, own = self._spans[group], self._own_member(group)
        filled: Counter[int] = Counter()
        for table in self.groups[group].tables:
            member = self._members.get(table.name, 0)
            stride, first = span if table.name in self._members else 1, filled[member]
            filled[member] += -(-(table.rows or 0) * stride // span)
            keying = _Keying(1, 0) if table.rows is None else _Keying(stride, first * span + member)
            self._keyings[table.name] = keying
            self.local_rows[table.name] = range(first, filled[member] if member == own else first)
        return filled


def _is_dynamic(group: Group) -> bool:
    return group.tables[0].rows is None


@host_kernel(allocates=False)
def _turn(block: int, span: int) -> np.int64:
    return np.int64((mix(block) >> np.uint64(32)) * np.uint64(span) >> np.uint64(32))


@host_kernel
def _turns(blocks: Ints, span: int) -> Ints:
    turns = np.empty_like(blocks)
    for place in range(len(blocks)):
        turns[place] = _turn(blocks[place], span)
    return turns


@host_kernel
def _locate(keys: Ints, first_rank: int, span: int, turned: bool) -> tuple[Ints, Ints]:
    owners, rows = np.empty_like(keys), np.empty_like(keys)
    for place in range(len(keys)):
        rows[place] = np.uint64(keys[place]) // np.uint64(span)
        member = keys[place] - rows[place] * span
        if turned:
            member += _turn(rows[place], span)
        owners[place] = first_rank + member - span * (member >= span)
    return owners, rows
