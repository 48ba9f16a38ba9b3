"""Memory that outlives a batch, so that no allocator reuses it behind the plan's back."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from nestc_runtime.core.tensors import Value, map_tensors, tensors_in
from nestc_runtime.devices import Accelerator, Device, Event

HEADROOM = 1.125  # batches differ a little in size, and a slot should soon stop growing
ALIGNMENT = 32  # bytes: enough for a GPU's widest load, and for an Ascend core's blocks
UNFILLED = torch.device("meta")


class Memory:
    """The tensors of one slot, or of one operation. Each name is a tensor of its own."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors: dict[str, Tensor] = {}
        self._pinned: dict[str, Tensor] = {}
        self._copies: dict[str, Event] = {}  # the last that read each pinned buffer

    @property
    def is_host(self) -> bool:
        """Whether the device computes in the host's memory, so that nothing need be copied."""
        return not isinstance(self._device, Accelerator)

    def floats(self, *shape: int, name: str = "", dtype: torch.dtype = torch.float32) -> Tensor:
        """Contents are undefined."""
        count = math.prod(shape)
        tensor = self._reserve(name, count * dtype.itemsize).view(dtype)[:count].view(shape)
        self._device.recycle(tensor)
        return tensor

    def upload(
        self, value: Value, name: str = "upload", fill: Callable[[Value], None] | None = None
    ) -> Value:
        """The value with every tensor in it on the device. Its numpy arrays stay on the host.

        The tensors travel together, in one copy that the host does not wait for. One on
        `UNFILLED` only reserves its place, and `fill` writes that straight into pinned memory.
        """
        if not isinstance(self._device, Accelerator):
            return value
        tensors = tensors_in(value)
        pinned, staged = self._pin(name, tensors)
        memory = self._reserve(name, len(pinned)).view(torch.uint8)[: len(pinned)]
        uploaded = _views(memory, tensors)
        for tensor, place in zip(tensors, staged, strict=True):
            if not tensor.is_meta:
                place.copy_(tensor)
        if fill is not None:
            fill(_holding(staged, value))
        memory.copy_(pinned, non_blocking=True)
        self._copies[name] = self._device.current.record_event()
        return _holding(uploaded, value)

    def download(self, value: Value, name: str = "download") -> Value:
        """The value on the host, until this name is used again. It waits for this stream."""
        if not isinstance(self._device, Accelerator):
            return value
        tensors = tensors_in(value)
        _, staged = self._pin(name, tensors)
        for tensor, place in zip(tensors, staged, strict=True):
            place.copy_(tensor, non_blocking=True)
        self._device.current.synchronize()
        return _holding(staged, value)

    def _reserve(self, name: str, size: int) -> Tensor:
        words = math.ceil(size / 4)
        if name not in self._tensors or len(self._tensors[name]) < words:
            self._tensors[name] = self._device.empty(math.ceil(words * HEADROOM))
        return self._tensors[name]

    def _pin(self, name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Pinned bytes that no copy is reading, and a place in them for each tensor."""
        if name in self._copies:
            self._copies.pop(name).synchronize()
        size = max(_offsets(tensors)[-1], ALIGNMENT)
        if name not in self._pinned or len(self._pinned[name]) < size:
            whole = 1 << (size - 1).bit_length()  # as the allocator would round it
            self._pinned[name] = torch.empty(whole, dtype=torch.uint8, pin_memory=True)
        pinned = self._pinned[name][:size]
        return pinned, _views(pinned, tensors)


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return list(accumulate((t.nbytes + -t.nbytes % ALIGNMENT for t in tensors), initial=0))


def _views(memory: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for offset, tensor in zip(_offsets(tensors), tensors, strict=False)
    ]


def _holding(tensors: Sequence[Tensor], value: Value) -> Value:
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), value)
