"""A table of any 64-bit ids, which holds a row from the first step that updates it.

Reading adds nothing, so rows in flight and evaluation leave no trace. Whether a row is evicted
follows from its last use and the step that asks; when its room is reused makes no difference.
"""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.indexing.backend import ABSENT
from nestc_runtime.core.indexing.keys import HashedKeys, cell_count, empty_cells, insert
from nestc_runtime.errors import StorageError
from nestc_runtime.spec import Group
from nestc_runtime.tables.disk import DiskRows
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.memory import available_memory
from nestc_runtime.tables.rows import empty_rows, pieces, row_bytes
from nestc_runtime.tables.stores import copy_rows

GROWTH = 1.25
_INDEX_BYTES = 40  # at most, for a row: its id, its last use, and three cells


class MemoryRows:
    """Rows that grow in place: the system moves a large block's pages, and copies nothing."""

    def __init__(self, group: Group) -> None:
        self.rows = empty_rows(group, 0)
        self._blocks = [np.empty(0, np.uint8) for _ in self.rows]

    def grow(self, count: int) -> None:
        """Any earlier view of `rows` is void."""
        grown = []
        for block, tensor in zip(self._blocks, self.rows, strict=True):
            width = tensor.shape[1]
            block.resize(count * width * tensor.itemsize, refcheck=False)
            flat = torch.from_numpy(block).view(tensor.dtype) if width else tensor
            grown.append(flat.view(count, width))
        self.rows = Rows(*grown)

    def prefetch(self, rows: Ints) -> None:
        """The copy kernel does its own."""


class DynamicStore:
    """Its rows fill the first slots, in no particular order."""

    def __init__(self, group: Group, kernels: GroupKernels, staleness: int = 0) -> None:
        """A read may judge eviction at a step up to `staleness` before its own."""
        self._staleness = staleness
        (self._table,) = group.tables
        self._group, self._kernels = group, kernels
        self._slots = DiskRows(group) if group.store == "disk" else MemoryRows(group)
        self._ids, self._last_used = np.empty(0, np.int64), np.empty(0, np.int64)  # by slot
        self._cells, self._count = empty_cells(0), 0
        self._lock = threading.Lock()  # the index is shared even by different rows

    @property
    def capacity(self) -> int:
        return len(self._ids)

    def read(self, rows: Ints, target: Rows, places: Ints, step: Ints | int) -> Ints:
        with self._lock:
            slots = self._find(rows, step)
            held = slots != ABSENT
            self._slots.prefetch(slots[held])
            copy_rows(self._kernels, self._slots.rows, slots[held], target, places[held])
        return np.flatnonzero(~held)

    def write(self, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        self.put(rows, source, places, step, next_step=step + 1 - self._staleness)

    def put(
        self, ids: Ints, source: Rows, places: Ints, last_used: Ints | int, next_step: int
    ) -> None:
        """To make room, it may drop the rows that `next_step` would find evicted."""
        with self._lock:
            if self._count + len(ids) > self.capacity:
                self._keep(self._is_alive(self._last_used[: self._count], next_step))
                self._grow(int((self._count + len(ids)) * GROWTH))
            slots = np.empty_like(ids)
            self._count = insert(ids, self._cells, self._ids, self._count, slots)
            self._last_used[slots] = last_used
            copy_rows(self._kernels, source, places, self._slots.rows, slots)

    def ids(self, step: int, used_since: int | None = None) -> Ints:
        """Those that it holds at that step, or only those that some step from `used_since` used."""
        last_used = self._last_used[: self._count]
        wanted = self._is_alive(last_used, step)
        if used_since is not None:
            wanted &= last_used >= used_since
        return self._ids[: self._count][wanted]

    def holds(self, ids: Ints, step: int) -> NDArray[np.bool_]:
        with self._lock:
            return np.asarray(self._find(ids, step) != ABSENT)

    def last_used(self, ids: Ints, step: int) -> Ints:
        """A row that it does not hold at that step counts as used by the step before."""
        slots, steps = self._find(ids, step), np.full_like(ids, step - 1)
        steps[slots != ABSENT] = self._last_used[slots[slots != ABSENT]]
        return steps

    def keep_only(self, ids: Ints) -> None:
        self._keep(np.isin(self._ids[: self._count], ids))

    def _find(self, ids: Ints, step: Ints | int) -> Ints:
        slots = HashedKeys(self._ids, self._cells).find(ids)
        if self._table.evict_after is not None and self._count:
            slots[~self._is_alive(self._last_used[slots], step)] = ABSENT
        return slots

    def _is_alive(self, last_used: Ints, step: Ints | int) -> NDArray[np.bool_]:
        limit = self._table.evict_after
        return np.ones(len(last_used), np.bool_) if limit is None else step - last_used <= limit

    def _keep(self, kept: NDArray[np.bool_]) -> None:
        """Moves the last rows into the slots of those that go."""
        if (count := int(kept.sum())) == self._count:
            return
        holes, moved = np.flatnonzero(~kept[:count]), count + np.flatnonzero(kept[count:])
        rows = self._slots.rows
        for piece in pieces(self._group, len(holes)):
            self._slots.prefetch(np.concatenate([moved[piece], holes[piece]]))
            copy_rows(self._kernels, rows, moved[piece], rows, holes[piece])
        self._ids[holes], self._last_used[holes] = self._ids[moved], self._last_used[moved]
        self._count = count
        self._reindex()

    def _grow(self, capacity: int) -> None:
        if capacity <= self.capacity:
            return
        each = _INDEX_BYTES + (row_bytes(self._group) if self._group.store == "memory" else 0)
        if (more := (capacity - self.capacity) * each) > (available := available_memory()):
            raise StorageError(
                f"table `{self._table.name}` cannot grow beyond {self._count:,} rows on this rank: "
                f"that needs {decimal(more)} more memory, but {decimal(available)} is "
                "available\nhelp: use more machines, `evict_after`, or `store = disk`"
            )
        self._slots.grow(capacity)
        self._ids.resize(capacity, refcheck=False)
        self._last_used.resize(capacity, refcheck=False)
        if cell_count(capacity) != len(self._cells):
            self._reindex()

    def _reindex(self) -> None:
        self._cells, ids = empty_cells(self.capacity), self._ids[: self._count]
        insert(ids, self._cells, self._ids, 0, np.empty_like(ids))
