"""Memory that outlives a batch, so that no allocator reuses it behind the plan's back."""

import math

import torch
from torch import Tensor

from nestc_runtime.devices import Device

HEADROOM = 1.125  # batches differ a little in size, and a slot should soon stop growing


class Memory:
    """The rows and gradients of one slot. Each name is a tensor of its own."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors: dict[str, Tensor] = {}

    def floats(self, *shape: int, name: str = "", dtype: torch.dtype = torch.float32) -> Tensor:
        """Contents are undefined."""
        count = math.prod(shape)
        tensor = self._reserve(name, count * dtype.itemsize).view(dtype)[:count].view(shape)
        self._device.recycle(tensor)
        return tensor

    def _reserve(self, name: str, size: int) -> Tensor:
        words = math.ceil(size / 4)
        if name not in self._tensors or len(self._tensors[name]) < words:
            self._tensors[name] = self._device.empty(math.ceil(words * HEADROOM))
        return self._tensors[name]
