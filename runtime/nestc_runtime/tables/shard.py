"""This rank's rows of every table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.errors import StateError
from nestc_runtime.spec import Group, Table
from nestc_runtime.tables.admission import Admission
from nestc_runtime.tables.changes import Changes, Extent, Since
from nestc_runtime.tables.disk import DiskStore
from nestc_runtime.tables.dynamic import DynamicStore
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.rows import HOST, empty_rows, initial_rows, named_columns, pieces
from nestc_runtime.tables.stores import Store, WholeStore, copy_rows
from nestc_runtime.tables.weight_files import WeightFile

LAST_USED = "last_used"
"""The column in which each row of a dynamic table has the last step that used it."""


class Shard:
    """A row that its store does not hold has its initial values, which are made when it is read."""

    def __init__(
        self,
        groups: Sequence[Group],
        kernels: Sequence[GroupKernels],
        placement: Placement,
        rank: int,
        seed: int,
        device: torch.device = HOST,
        staleness: int = 0,
    ) -> None:
        """`kernels` are the host's. Groups with `store = device` are allocated on `device`."""
        self.placement, self.rank, self.seed = placement, rank, seed
        self.steps = 0
        """How many steps the model holds. `dump` and `restore` judge evictions by it."""
        self.tables = [table for group in groups for table in group.tables]
        self.rows: dict[int, Rows] = {}
        """By group, those that are held whole: for kernels that work on a table in place."""
        self._groups, self._kernels, self._staleness = groups, kernels, staleness
        files = [(t, WeightFile(g, t)) for g in groups for t in g.tables if t.init.name == "file"]
        self._stores = [self._open(number, device) for number in range(len(groups))]
        self.admissions = {
            number: Admission(groups[number], store)
            for number, store in enumerate(self._stores)
            if isinstance(store, DynamicStore) and groups[number].tables[0].admit_after > 1
        }
        """By group, for the tables that have `admit_after`."""
        self.changes = Changes(
            {
                number: Extent(placement.group_rows[number], device if group.is_resident else HOST)
                for number, group in enumerate(groups)
                if group.tables[0].rows is not None and not group.frozen
            }
        )
        for number in self.rows:
            self._fill(number)
        for table, file in files:
            for ids, weights in file.pieces():
                self.restore(table, ids, {"weight": weights})

    def read(self, group: int, rows: Ints, target: Rows, places: Ints, step: Ints | int) -> None:
        """Copies rows to those places in host memory, as a step, or each row's own, sees them."""
        absent = self._stores[group].read(rows, target, places, step)
        if len(absent):
            self._make(group, rows[absent], target, places[absent])

    def write(self, group: int, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        """Stores rows, as that step has left them, from those places in host memory."""
        if admission := self.admissions.get(group):
            admitted = admission.has_admitted(rows, step)
            rows, places = rows[admitted], places[admitted]
        self._stores[group].write(rows, source, places, step)
        self.changes.note(group, torch.from_numpy(rows))

    def weights_of(self, group: int, rows: Ints) -> Tensor:
        """Copies of some of this rank's rows, on the host."""
        copies = empty_rows(self._groups[group], len(rows))
        self.read(group, rows, copies, np.arange(len(rows)), self.steps)
        return copies.weights

    def columns(self, table: Table) -> dict[str, Tensor]:
        """What `dump` gives for each row, as tensors of no rows."""
        _, group = self._group_of(table)
        ages = {LAST_USED: torch.empty(0, 1, dtype=torch.int64)} if table.rows is None else {}
        return named_columns(group, empty_rows(group, 0)) | ages

    def dump(
        self, table: Table, since: Since | None = None
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Copies of this rank's rows, a few megabytes at a time: their ids, and their columns.

        A row that several ranks hold comes from only one. With `since`, only changed rows come.
        """
        number, _ = self._group_of(table)
        if not self.placement.is_first_copy(number):
            return
        for rows, ids in self._own(table, since):
            _, columns = self._copies(number, rows)
            yield torch.from_numpy(ids), {name: c.contiguous() for name, c in columns.items()}

    def restore(self, table: Table, ids: Tensor, columns: Mapping[str, Tensor]) -> None:
        """Takes any rows, and keeps those that this rank owns. A column not given is kept."""
        number, group = self._group_of(table)
        given, store = np.ascontiguousarray(ids, np.int64), self._stores[number]
        self._check(table, given, columns)
        self.changes.forget()
        for piece in pieces(group, len(given)):
            keys = self.placement.keys(table.name, torch.from_numpy(given[piece]))
            owners, rows = (x.numpy() for x in self.placement.locate(number, keys))
            own = np.flatnonzero(owners == self.rank)
            copies, views = self._copies(number, rows[own])
            for name, column in columns.items():
                views[name].copy_(column.detach()[piece][torch.from_numpy(own)])
            if isinstance(store, DynamicStore):
                last_used = views[LAST_USED].numpy()[:, 0]
                store.put(rows[own], copies, np.arange(len(own)), last_used, self.steps)
            else:
                store.write(rows[own], copies, np.arange(len(own)), self.steps)

    def dump_counters(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """By table, this rank's ids that wait for a row. As in `dump`, each comes from one rank."""
        for number, admission in self.admissions.items():
            if self.placement.is_first_copy(number):
                yield self._groups[number].tables[0].name, admission.waiting(self.steps)

    def restore_counters(self, table: str, columns: Mapping[str, Tensor]) -> None:
        """Takes any, and keeps this rank's, if the table still has `admit_after`."""
        number = self.placement.group_of[table]
        if admission := self.admissions.get(number):
            own = self.placement.locate(number, columns["ids"].clone())[0] == self.rank
            ids, uses, last_used = (columns[x][own].numpy() for x in ("ids", "uses", LAST_USED))
            admission.restore(ids, uses, last_used, self.steps)

    def first_holder(self, table: Table) -> int:
        """The rank whose `dump` gives the rows of that table that this rank holds."""
        return self.placement.replica_ranks(self._group_of(table)[0]).start

    def holds(self, table: Table, ids: Tensor) -> bool:
        """Whether the rows of all these ids lie on this rank."""
        keys = self.placement.keys(table.name, ids.long())
        return bool((self.placement.locate(self._group_of(table)[0], keys)[0] == self.rank).all())

    def clear(self, table: Table, but: Tensor | None = None) -> None:
        """Forgets a dynamic table's rows, `but` for some ids. Any other table always has all."""
        self.changes.forget()
        if isinstance(store := self._stores[self._group_of(table)[0]], DynamicStore):
            store.keep_only(np.ascontiguousarray([] if but is None else but, np.int64))
        if admission := self.admissions.get(self._group_of(table)[0]):
            admission.clear(self.steps, but_waiting=but is not None)

    def close(self) -> None:
        """Gives back the memory and the disk, though the trainer may live on."""
        self.rows.clear()
        self._stores.clear()
        self.admissions.clear()
        self.changes.forget()

    def _open(self, number: int, device: torch.device) -> Store:
        group, kernels = self._groups[number], self._kernels[number]
        count = self.placement.group_rows[number]
        if group.tables[0].rows is None:
            return DynamicStore(group, kernels, self._staleness)
        if group.store == "disk":
            return DiskStore(group, count, kernels)
        self.rows[number] = empty_rows(group, count, device if group.store == "device" else HOST)
        return WholeStore(self.rows[number], kernels)

    def _fill(self, number: int) -> None:
        group = self._groups[number]
        for table in group.tables:
            for rows, ids in self._own(table):
                made = initial_rows(group, table, torch.from_numpy(ids), self.seed)
                self.write(number, rows, made, np.arange(len(rows)), 0)

    def _make(self, number: int, rows: Ints, target: Rows, places: Ints) -> None:
        group = self._groups[number]
        for table in group.tables:
            ids, into = rows, places
            if table.rows is not None:
                span = self.placement.local_rows[table.name]
                its = (span.start <= rows) & (rows < span.stop)
                ids, into = self._ids(table, rows[its]), places[its]
            made = initial_rows(group, table, torch.from_numpy(ids), self.seed)
            copy_rows(self._kernels[number], made, np.arange(len(ids)), target, into)

    def _check(self, table: Table, ids: Ints, columns: Mapping[str, Tensor]) -> None:
        """Kernels check no bounds."""
        if table.rows is not None and ids.size and ids.view(np.uint64).max() >= table.rows:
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

    def _own(self, table: Table, since: Since | None = None) -> Iterator[tuple[Ints, Ints]]:
        """This rank's rows of a table and their ids, in pieces."""
        number, group = self._group_of(table)
        if isinstance(store := self._stores[number], DynamicStore):
            held = store.ids(self.steps, used_since=since.steps if since else None)
            yield from ((held[piece], held[piece]) for piece in pieces(group, len(held)))
            return
        own = self.placement.local_rows[table.name]
        changed = since.rows(number, own) if since else None
        for piece in pieces(group, len(own if changed is None else changed)):
            first, stop = own.start + piece.start, own.start + piece.stop
            rows = np.arange(first, stop) if changed is None else changed[piece]
            ids = self._ids(table, rows)
            real = ids < cast(int, table.rows)
            yield rows[real], ids[real]

    def _ids(self, table: Table, rows: Ints) -> Ints:
        return self.placement.ids(table.name, rows)

    def _copies(self, number: int, rows: Ints) -> tuple[Rows, dict[str, Tensor]]:
        """Copies of some rows, and their columns, which are views."""
        group, store = self._groups[number], self._stores[number]
        copies = empty_rows(group, len(rows))
        self.read(number, rows, copies, np.arange(len(rows)), self.steps)
        columns = named_columns(group, copies)
        if isinstance(store, DynamicStore):
            columns[LAST_USED] = torch.from_numpy(store.last_used(rows, self.steps))[:, None]
        return copies, columns
