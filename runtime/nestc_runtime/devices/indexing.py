"""The index back ends of accelerators."""

import inspect
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from nestc_runtime.core.indexing.backend import DEVICE_KERNELS, IndexBackend, IndexKernel
from nestc_runtime.devices.vendors import Driver

_FLOAT_ALIGNMENT = 8  # enough for a GPU's widest load, and for an Ascend core's blocks


class DeviceBackend(IndexBackend):
    """Runs index kernels as torch's operations, which is how an NPU gets int64 arithmetic."""

    def __init__(self, driver: Driver, location: torch.device) -> None:
        self._driver, self.location = driver, location
        self._ranges: list[Tensor] = []  # none is freed, since any stream may be reading it
        self._lock = threading.Lock()

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        if not on_host:
            return tensors
        pieces = [tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in on_host]
        if gaps := on_host[0].is_floating_point():
            pieces = [x for p in pieces for x in (p, p.new_zeros(-len(p) % _FLOAT_ALIGNMENT))]
        sizes = [piece.numel() for piece in pieces]
        arrived = iter(self.upload_joined(pieces).split_with_sizes(sizes)[:: 1 + gaps])
        return [_shaped(next(arrived), x) if x.is_cpu else x for x in tensors]

    def upload_joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """torch's allocator reuses the pinned memory only once the copy has ended."""
        size = sum(tensor.numel() for tensor in tensors)
        pinned = torch.empty(size, dtype=tensors[0].dtype, pin_memory=True)
        return self.send(torch.cat(list(tensors), out=pinned))

    def send(self, pinned: Tensor) -> Tensor:
        """A copy on the device, which the host does not wait for."""
        there = torch.empty(pinned.shape, dtype=pinned.dtype, device=self.location)
        return there.copy_(pinned, non_blocking=True)

    def arange(self, count: int) -> Tensor:
        with self._lock:
            if not self._ranges or self._ranges[-1].numel() < count:
                self._ranges.append(super().arange(2 * count))
                self._driver.current_stream(self.location).synchronize()
            return self._ranges[-1][:count]


class TritonBackend(DeviceBackend):
    def run(self, kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
        if count:
            self._launch(kernel, count, *arguments)

    def warm_up(self) -> None:
        nothing = self.empty(1)
        for kernel in DEVICE_KERNELS:
            _, *parameters = inspect.signature(kernel).parameters.values()
            self._launch(kernel, 0, *(0 if p.annotation is int else nothing for p in parameters))

    def _launch(self, kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
        from nestc_runtime.core.indexing.triton import launch  # Triton may be absent

        launch(kernel, count, *arguments)


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    return flat if like.ndim == 1 else flat.view(like.shape)
