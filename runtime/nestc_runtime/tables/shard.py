"""This rank's rows of every table."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.arrays import Ints
from nestc_runtime.errors import StateError
from nestc_runtime.spec import Group, Table
from nestc_runtime.tables.initial import initial_rows
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.rows import HOST, empty_rows, named_columns, pieces


class Shard:
    def __init__(
        self,
        groups: Sequence[Group],
        kernels: Sequence[GroupKernels],
        placement: Placement,
        rank: int,
        seed: int,
        device: torch.device = HOST,
    ) -> None:
        """`kernels` are the host's. Groups with `store = device` are allocated on `device`."""
        self.placement, self.rank = placement, rank
        self.tables = [table for group in groups for table in group.tables]
        self._groups, self._kernels = groups, kernels
        self.rows = {
            number: empty_rows(group, count, device if group.store == "device" else HOST)
            for number, (group, count) in enumerate(zip(groups, placement.group_rows, strict=True))
        }
        """By group, for kernels that work on a table in place."""
        for table in self.tables:
            number, group = self._group_of(table)
            for rows, ids in self._own(table):
                made = initial_rows(group, table, ids, seed)
                self.write(number, rows, made, np.arange(len(rows)), 0)

    def read(self, group: int, rows: Ints, target: Rows, places: Ints, step: int) -> None:
        """Copies rows, as that step must see them, to those places in host memory."""
        self._copy(group, self.rows[group], rows, target, places)

    def write(self, group: int, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        """Stores rows, as that step has left them, from those places in host memory."""
        self._copy(group, source, places, self.rows[group], rows)

    def columns(self, table: Table) -> dict[str, Tensor]:
        """What `dump` gives for each row, as tensors of no rows."""
        _, group = self._group_of(table)
        return named_columns(group, empty_rows(group, 0))

    def dump(self, table: Table) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Copies of this rank's rows, a few megabytes at a time: their ids, and their columns."""
        number, group = self._group_of(table)
        for rows, ids in self._own(table):
            columns = named_columns(group, self._copies(number, rows))
            yield torch.from_numpy(ids), {name: c.contiguous() for name, c in columns.items()}

    def restore(self, table: Table, ids: Tensor, columns: Mapping[str, Tensor]) -> None:
        """Takes any rows, and keeps those that this rank owns. A column not given is kept."""
        number, group = self._group_of(table)
        given = np.ascontiguousarray(ids, np.int64)
        self._check(table, given, columns)
        for piece in pieces(group, len(given)):
            owners, rows = self.placement.locate(self.placement.keys(table.name, given[piece]))
            own = np.flatnonzero(owners == self.rank)
            copies = self._copies(number, rows[own])
            for name, column in named_columns(group, copies).items():
                if name in columns:
                    column.copy_(columns[name].detach()[piece][torch.from_numpy(own)])
            self.write(number, rows[own], copies, np.arange(len(own)), 0)

    def clear(self, table: Table) -> None:
        """Forgets a dynamic table's rows. Any other table always has all of its own."""

    def _check(self, table: Table, ids: Ints, columns: Mapping[str, Tensor]) -> None:
        """Kernels check no bounds."""
        if ids.size and ids.view(np.uint64).max() >= table.rows:
            raise StateError(f"table `{table.name}` has only the rows 0 to {table.rows - 1}")
        shapes = {name: [len(ids), *c.shape[1:]] for name, c in self.columns(table).items()}
        for name, column in columns.items():
            if name not in shapes:
                raise StateError(f"the rows of table `{table.name}` have no `{name}`")
            if (found := list(column.shape)) != shapes[name]:
                raise StateError(
                    f"`{table.name}.{name}` must have shape {shapes[name]}, not {found}"
                )

    def _group_of(self, table: Table) -> tuple[int, Group]:
        number = self.placement.group_of[table.name]
        return number, self._groups[number]

    def _own(self, table: Table) -> Iterator[tuple[Ints, Ints]]:
        """This rank's rows of a table and their ids, in pieces."""
        own = self.placement.local_rows[table.name]
        for piece in pieces(self._group_of(table)[1], len(own)):
            rows = np.arange(own.start + piece.start, own.start + piece.stop)
            ids = self.placement.ids(table.name, self.rank, rows)
            yield rows[ids < table.rows], ids[ids < table.rows]

    def _copies(self, group: int, rows: Ints) -> Rows:
        copies = empty_rows(self._groups[group], len(rows))
        self.read(group, rows, copies, np.arange(len(rows)), 0)
        return copies

    def _copy(self, group: int, source: Rows, rows: Ints, target: Rows, places: Ints) -> None:
        index, target_index = torch.from_numpy(rows), torch.from_numpy(places)
        if source.weights.is_cpu and target.weights.is_cpu:
            self._kernels[group].copy(source, index, target, target_index)
        else:
            for origin, destination in zip(source, target, strict=True):
                destination[target_index] = origin[index].to(destination.device)
