"""Rows in a memory-mapped file. The system keeps as many of them in memory as there is room for."""

import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numba
import numpy as np
import torch
from rich.filesize import decimal

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.errors import StorageError
from nestc_runtime.spec import Group
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.rows import DTYPES, empty_rows, names_of
from nestc_runtime.tables.stores import copy_rows

FOLDER_VARIABLE = "NESTC_DISK"
_WORD = 4
PAGE, WILL_NEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_madvise = numba.types.ExternalFunction("madvise", numba.intc(numba.intp, numba.intp, numba.intc))


class DiskRows:
    """Each row is one record, so one read of the disk: its weights, its state, and a mark.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._folder = group, disk_folder()
        self._weight_bytes = group.dim * DTYPES[group.dtype].itemsize
        self._state_start = self._weight_bytes + -self._weight_bytes % _WORD
        self._record_bytes = self._state_start + (group.state_width + 1) * _WORD
        self._size = self._address = 0
        self.rows = empty_rows(group, 0)
        self.marks = torch.empty(0, dtype=torch.uint8)
        """Zero until someone sets them."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(prefix="nestc-", dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._refusal(error.strerror) from error
        weakref.finalize(self, self._file.close)

    def grow(self, count: int) -> None:
        """Keeps the rows that it has, and writes nothing."""
        if (size := count * self._record_bytes) <= self._size:
            return
        try:
            self._reserve(size)
            mapping = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise self._refusal(f"{error.strerror}, for {decimal(size)}") from error
        mapping.madvise(mmap.MADV_RANDOM)  # a row's neighbours are not worth reading
        records = torch.frombuffer(mapping, dtype=torch.uint8).view(count, self._record_bytes)
        self._size, self._address, self.marks = size, records.data_ptr(), records[:, -1]
        self.rows = Rows(
            records.view(DTYPES[self._group.dtype])[:, : self._group.dim],
            records.view(torch.float32)[:, self._state_start // _WORD : -1],
        )

    def prefetch(self, rows: Ints) -> None:
        """Starts all the reads at once. Page faults would wait for them one by one."""
        _ask_for(self._address, self._record_bytes, rows)

    def _reserve(self, size: int) -> None:
        """A mapped write that finds the disk full kills the process, so take the room now."""
        more, free = size - self._size, shutil.disk_usage(self._folder).free
        if more > free:
            raise self._refusal(f"that needs {decimal(more)}, but {decimal(free)} is free")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), self._size, more)
        else:
            self._file.truncate(size)

    def _refusal(self, cause: str | None) -> StorageError:
        return StorageError(
            f"cannot keep {names_of(self._group.tables)} in {self._folder}: {cause}\n"
            f"help: set {FOLDER_VARIABLE} to a folder on a local disk with room"
        )


class DiskStore:
    """A fixed number of rows. It holds only those that were written, so it starts at once."""

    def __init__(self, group: Group, count: int, kernels: GroupKernels) -> None:
        self._disk, self._kernels = DiskRows(group), kernels
        self._disk.grow(count)

    def read(self, rows: Ints, target: Rows, places: Ints, step: Ints | int) -> Ints:
        self._disk.prefetch(rows)
        held = self._disk.marks[torch.from_numpy(rows)].numpy() != 0
        copy_rows(self._kernels, self._disk.rows, rows[held], target, places[held])
        return np.flatnonzero(~held)

    def write(self, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        copy_rows(self._kernels, source, places, self._disk.rows, rows)
        self._disk.marks[torch.from_numpy(rows)] = 1


def disk_folder() -> Path:
    """/tmp is often memory itself, and /var/tmp is not."""
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser()
    return Path("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())


@host_kernel(allocates=False)
def _ask_for(address: int, record_bytes: int, rows: Ints) -> None:
    asked = 0
    for row in rows:
        stop = address + (row + 1) * record_bytes
        first = (stop - record_bytes) // PAGE * PAGE
        if first != asked or stop > asked + PAGE:  # rows in order share pages
            _madvise(first, stop - first, WILL_NEED)
            asked = first
