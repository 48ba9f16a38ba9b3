"""Memory that outlives a batch, so that no allocator reuses it behind the plan's back."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nestc_runtime.devices import Device

HEADROOM = 1.125  # batches differ a little in size, and a slot should soon stop growing

Views = TypeVar("Views")


class Memory:
    """The rows and gradients of one slot. Each name is a tensor of its own."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors: dict[str, Tensor] = {}
        self._viewed: tuple[object, Tensor, Any] | None = None

    def floats(self, *shape: int, name: str = "", dtype: torch.dtype = torch.float32) -> Tensor:
        """Contents are undefined."""
        count = math.prod(shape)
        tensor = self._reserve(name, count * dtype.itemsize)
        tensor = (tensor if dtype is torch.float32 else tensor.view(dtype))[:count]
        self._device.recycle(tensor)
        return tensor.view(shape) if shape[1:] else tensor

    def viewed(self, count: int, view: Callable[[Tensor], Views]) -> Views:
        """Views of that many floats, which are made anew only when the arguments change."""
        if self._viewed is None or self._viewed[0] != (count, view):
            vector = self.floats(count, name="viewed")
            self._viewed = (count, view), vector, view(vector)
        self._device.recycle(self._viewed[1])
        views: Views = self._viewed[2]
        return views

    def _reserve(self, name: str, size: int) -> Tensor:
        words = math.ceil(size / 4)
        if name not in self._tensors or self._tensors[name].numel() < words:
            self._tensors[name] = self._device.empty(math.ceil(words * HEADROOM))
        return self._tensors[name]
