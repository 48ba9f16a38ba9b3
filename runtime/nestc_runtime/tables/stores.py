"""The ways in which one rank keeps a group's rows."""

from typing import Protocol

import numpy as np
import torch

from nestc_runtime.core.arrays import Ints
from nestc_runtime.tables.kernels import GroupKernels, Rows


class Store(Protocol):
    """`read` and `write` may run at once, on different rows. Their `places` are the host's."""

    def read(self, rows: Ints, target: Rows, places: Ints, step: Ints | int) -> Ints:
        """Copies the rows that it holds at that step. Returns which of `rows` it does not hold."""

    def write(self, rows: Ints, source: Rows, places: Ints, step: int) -> None: ...


class WholeStore:
    """Every row from the start, in the host's memory or a device's."""

    def __init__(self, held: Rows, kernels: GroupKernels) -> None:
        self._held, self._kernels = held, kernels

    def read(self, rows: Ints, target: Rows, places: Ints, step: Ints | int) -> Ints:
        copy_rows(self._kernels, self._held, rows, target, places)
        return np.empty(0, np.int64)

    def write(self, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        copy_rows(self._kernels, source, places, self._held, rows)


def copy_rows(kernels: GroupKernels, source: Rows, rows: Ints, target: Rows, places: Ints) -> None:
    """On all of torch's threads: by the host's kernel where it can be used, or else by torch."""
    index, target_index = torch.from_numpy(rows), torch.from_numpy(places)
    if all(tensor.is_cpu and tensor.is_contiguous() for tensor in (*source, *target)):
        kernels.copy(source, index, target, target_index)
    else:
        for origin, destination in zip(source, target, strict=True):
            destination[target_index] = origin[index].to(destination.device)
