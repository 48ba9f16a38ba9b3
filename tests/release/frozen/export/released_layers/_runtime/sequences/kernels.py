"""The contract that a package's attention kernels keep, and their place in autograd's graph.

Each list is cut into tiles of `rows` tokens. A program owns one tile of a result and walks over
the others of its list, so nothing is padded, no matrix of scores leaves the chip, and no sum is
atomic: the same input gives the same bits. The backward pass computes the scores again.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._runtime.dense.lists import Lists
from ..._runtime.sequences.tiles import add_rows


class AttentionKernels(Protocol):
    """`operands` are `tiles, qkv, by_distance`, then `by_gap, times` if timed, then `1 / n`.

    A row of `tiles` is a list's first token, its length, and the tile's first position in it.
    `qkv` is `[tokens, 3, heads, dim]`. All tensors are contiguous, and results are overwritten.
    """

    @property
    def rows(self) -> int: ...

    def forward(self, operands: Sequence[Tensor | float], out: Tensor) -> None:
        """`out` becomes what `attend` gives."""

    def backward(
        self,
        operands: Sequence[Tensor | float],
        out_gradient: Tensor,
        qkv_gradient: Tensor,
        sums: Sequence[Tensor],
    ) -> None:
        """`sums` has each tile's share of each bias's gradient.

        That of `by_distance` is `[tiles, 2 * rows]`, for the distances from `rows` less than the
        tile's first position. That of `by_gap` is `[tiles, GAP_BUCKETS]`.
        """


KernelsByShape = Mapping[tuple[str, bool, int, int], AttentionKernels]
"""A Triton module's `ATTENTION`: by kind, whether it is timed, heads, and a head's width."""


class Launch(NamedTuple):
    """All that attention takes but has no gradient for."""

    kernels: AttentionKernels
    tiles: Tensor
    times: Tensor | None
    longest: int
    width: int  # of the result

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        out: Tensor = _Attention.apply(self, q, k, v, *biases)  # type: ignore[no-untyped-call]
        return out

    def operands(self, qkv: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor | float]:
        """The stack is made again for the backward pass: the layer keeps its parts anyway."""
        times = [] if self.times is None else [self.times.contiguous()]
        return [self.tiles, torch.stack(list(qkv), 1), *biases, *times, 1 / self.longest]


def tiles_of(lists: Lists, rows: int) -> Tensor:
    """Made on the device, with no wait for it."""
    tiles = Lists((lists.lengths + rows - 1) // rows, tokens=_count(lists.host_lengths, rows))
    owners = tiles.owners
    return torch.stack([lists.starts[owners], lists.lengths[owners], tiles.positions * rows], 1)


def _count(lengths: Tensor, rows: int) -> int:
    return int(((lengths + rows - 1) // rows).sum())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, *inputs: Tensor) -> Tensor:
        ctx.launch = launch
        ctx.save_for_backward(*inputs)
        out = inputs[0].new_empty(len(inputs[0]), launch.width)
        launch.kernels.forward(launch.operands(inputs[:3], inputs[3:]), out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        launch: Launch = ctx.launch
        q, k, v, *biases = ctx.saved_tensors
        tiles, rows = launch.tiles, launch.kernels.rows
        d_qkv = q.new_empty(len(q), 3, *q.shape[1:])
        sums = [q.new_empty(len(tiles), size) for size in (2 * rows, *map(len, biases[1:]))]
        operands = launch.operands((q, k, v), biases)
        launch.kernels.backward(operands, gradient.contiguous(), d_qkv, sums)
        # With a margin on each side, for the distances that no pair has.
        d_distance = q.new_zeros(len(biases[0]) + 2 * rows)
        add_rows(d_distance, tiles[:, 2:] + torch.arange(2 * rows, device=q.device), sums[0])
        return None, *d_qkv.unbind(1), d_distance[rows:-rows], *(each.sum(0) for each in sums[1:])
