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
from torch import Tensor, searchsorted, tensor, where

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.hashing import Bits, mix
from nestc_runtime.core.indexing.backend import IndexBackend, index_kernel
from nestc_runtime.core.indexing.host import HOST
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
        self.rows = {t.name: t.rows for group in spec.groups for t in group.tables}
        span = ranks // copies_on(ranks, spec.copies)
        self.copy_ranks = range(rank - rank % span, rank - rank % span + span)
        """The ranks that share this rank's copy of the tables, and so all that it asks for rows."""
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

    def keying(self, table: str) -> tuple[int, int]:
        """An id's key is the id times the first of these, plus the second."""
        return self._keyings[table].stride, self._keyings[table].base

    def keys(self, table: str, ids: Tensor) -> Tensor:
        stride, base = self.keying(table)
        return ids * stride + base

    def locate(
        self, group: int, keys: Tensor, backend: IndexBackend = HOST
    ) -> tuple[Tensor, Tensor]:
        """Each key's owner in this rank's copy, and its row there."""
        span, shape = self._spans[group], self.groups[group]
        first = self.rank - self.rank % span
        owners, rows = backend.empty(len(keys)), backend.empty(len(keys))
        if not _is_dynamic(shape):
            kernel = _locate_turned if shape.shard == "rows" else _locate
            backend.run(kernel, len(keys), keys, first, span, owners, rows)
        elif (member := self._members.get(shape.tables[0].name)) is None:
            backend.run(_locate_dynamic, len(keys), rows := keys, first, span, owners)
        else:
            owners, rows = owners.fill_(first + member), keys
        return owners, rows

    def ids(self, table: str, rows: Ints) -> Ints:
        """The ids of some of this rank's rows. A table's last may be padding, past its end."""
        group, keying = self.group_of[table], self._keyings[table]
        span = self._spans[group]
        turns = _turn(rows, span) if self.groups[group].shard == "rows" else 0
        ids: Ints = (rows * span + (self.rank - turns) % span - keying.base) // keying.stride
        return ids

    def group_ids(self, group: int, rows: Tensor, backend: IndexBackend) -> Tensor:
        """The same for rows of any of a group's tables, without waiting for a device."""
        shape = self.groups[group]
        if _is_dynamic(shape):
            return rows
        held = (self.local_rows[table.name] for table in shape.tables)
        (firsts,) = backend.upload([tensor([0, *(each.start for each in held if each)])])
        tables, ids = searchsorted(firsts[1:], rows, right=True), backend.empty(len(rows))
        span = self._spans[group] if shape.shard == "rows" else 1
        backend.run(_row_ids, len(rows), rows, firsts, tables, self.rank, span, ids)
        return ids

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


def _turn(block: Bits, span: int) -> Bits:
    return (mix(block) >> 32 & 0xFFFFFFFF) * span >> 32


@index_kernel
def _locate(
    i: Tensor, keys: Tensor, first_rank: int, span: int, owners: Tensor, rows: Tensor
) -> None:
    key = where(keys[i] < 0, 0, keys[i])  # padding, or an id that will be refused
    row = key // span
    owners[i] = first_rank + key - row * span
    rows[i] = row


@index_kernel
def _locate_turned(
    i: Tensor, keys: Tensor, first_rank: int, span: int, owners: Tensor, rows: Tensor
) -> None:
    key = where(keys[i] < 0, 0, keys[i])
    row = key // span
    member = key - row * span + _turn(row, span)
    owners[i] = first_rank + where(member < span, member, member - span)
    rows[i] = row


@index_kernel
def _row_ids(
    i: Tensor, rows: Tensor, firsts: Tensor, tables: Tensor, rank: int, span: int, ids: Tensor
) -> None:
    ids[i] = (rows[i] - firsts[tables[i]]) * span + (rank + span - _turn(rows[i], span)) % span


@index_kernel
def _locate_dynamic(i: Tensor, ids: Tensor, first_rank: int, span: int, owners: Tensor) -> None:
    owners[i] = first_rank + _turn(ids[i], span)
