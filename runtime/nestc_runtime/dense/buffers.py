"""The buffers of modules with `exact = false`, such as a batch norm's running statistics.

They behave as under DDP with gradient accumulation: every rank begins a step with rank 0's, and its
micro-batches update them in turn. But the pipeline computes batches that are then dropped, and a
step may fail. So a step works on copies, and rank 0's take effect only when it commits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import foreach_copy_
from nestc_runtime.dense.module_options import is_exact
from nestc_runtime.errors import ModuleError


class InexactBuffers:
    def __init__(self, graph: nn.Module) -> None:
        owners = (
            x for module in graph.children() if not is_exact(module) for x in module.modules()
        )
        self._slots = [
            (owner, name)
            for owner in dict.fromkeys(owners)
            for name, _ in owner.named_buffers(recurse=False, remove_duplicate=False)
        ]
        for buffer in self.tensors():
            buffer.data = buffer.contiguous()
        self._sizes = [buffer.nbytes for buffer in self.tensors()]
        self.size = sum(self._sizes)
        """How many floats they take among a step's sums."""

    def tensors(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self._slots]

    @contextmanager
    def replaced_by(self, working: list[Tensor]) -> Iterator[None]:
        """For one training pass. `working` is empty before a step's first, and is updated."""
        committed = self.tensors()
        if not working:
            copies = {buffer: buffer.clone() for buffer in committed}  # those that are tied stay so
            working += (copies[buffer] for buffer in committed)
        self._put(working)
        try:
            yield
            working[:] = self._checked(self.tensors(), committed)
        finally:
            self._put(committed)

    def offer(self, working: Sequence[Tensor], total: Tensor) -> None:
        """Only rank 0 does. A float for each byte, added to the others' zeros, keeps every bit."""
        if self.size:
            total.copy_(torch.cat([_bytes(x.detach()) for x in working or self.tensors()]))

    def commit(self, total: Tensor) -> None:
        if self.size:
            parts = total.to(torch.uint8).split_with_sizes(self._sizes)
            foreach_copy_([_bytes(buffer) for buffer in self.tensors()], parts)

    def _put(self, buffers: Sequence[Tensor]) -> None:
        for (owner, name), buffer in zip(self._slots, buffers, strict=True):
            setattr(owner, name, buffer)

    def _checked(self, found: list[Tensor], committed: Sequence[Tensor]) -> list[Tensor]:
        for (owner, name), now, was in zip(self._slots, found, committed, strict=True):
            if now is None or (now.shape, now.dtype) != (was.shape, was.dtype):
                raise ModuleError(
                    f"the buffer `{name}` of a {type(owner).__name__} has changed its shape or "
                    "type, so the ranks cannot share it; register it as it will stay"
                )
        return found


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
