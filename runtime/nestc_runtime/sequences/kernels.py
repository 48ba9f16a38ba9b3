"""Launches a package's kernels for attention and for picked keys, as nodes of autograd's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nestc_runtime.dense.attention_kernels import AttentionKernels
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.pick_kernels import PickKernels
from nestc_runtime.sequences.tiles import add_rows


class Launch(NamedTuple):
    """All that attention takes but has no gradient for."""

    kernels: AttentionKernels
    tiles: Tensor
    times: Tensor | None
    scale: float
    width: int  # of the result
    softmax: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        qkv = (each.to(operand_dtype(self.kernels)) for each in (q, k, v))
        out: Tensor = _Attention.apply(self, *qkv, *biases)  # type: ignore[no-untyped-call]
        return out

    def operands(self, qkv: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor | float]:
        """The stack is made again for the backward pass: the layer keeps its parts anyway."""
        times = [] if self.times is None else [self.times.contiguous()]
        return [self.tiles, torch.stack(list(qkv), 1), *biases, *times, self.scale]


def operand_dtype(kernels: AttentionKernels) -> torch.dtype:
    return torch.bfloat16 if kernels.precision == "bf16" else torch.float32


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
        q = inputs[0]
        out = q.new_empty(len(q), launch.width)
        log_sums = [q.new_empty(q.shape[:2], dtype=torch.float32)] if launch.softmax else []
        launch.kernels.forward([*launch.operands(inputs[:3], inputs[3:]), *log_sums], out)
        ctx.launch = launch
        ctx.save_for_backward(*inputs, *([*log_sums, out] if launch.softmax else []))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        launch: Launch = ctx.launch
        q, k, v, *biases = ctx.saved_tensors
        tiles, rows, of_softmax = launch.tiles, launch.kernels.rows, []
        if launch.softmax:
            *biases, log_sums, out = biases
            of_softmax = [log_sums, (out.float() * gradient).view(q.shape).sum(2)]
        sizes = [len(bias) for bias in biases]
        if not launch.softmax:
            sizes[0] = 2 * rows
        sums = [bias.new_empty(len(tiles), n) for bias, n in zip(biases, sizes, strict=True)]
        d_qkv = q.new_empty(len(q), 3, *q.shape[1:])
        operands = [*launch.operands((q, k, v), biases), *of_softmax]
        launch.kernels.backward(operands, gradient.contiguous(), d_qkv, sums)
        d_distance = [] if launch.softmax else [_by_distance(sums.pop(0), tiles, len(biases[0]))]
        return None, *d_qkv.unbind(1), *d_distance, *(each.sum(0) for each in sums)


def _by_distance(sums: Tensor, tiles: Tensor, longest: int) -> Tensor:
    """Adds up the tiles' shares, with a margin on each side for distances that no pair has."""
    rows = sums.shape[1] // 2
    total = sums.new_zeros(longest + 2 * rows)
    add_rows(total, tiles[:, 2:] + torch.arange(2 * rows, device=sums.device), sums, on_cpu=False)
    return total[rows:-rows]


def picked_products(
    kernels: PickKernels, queries: Tensor, keys: Tensor, picks: Tensor, held: torch.dtype | None
) -> Tensor:
    """`[queries, picks]`. The keys are first rounded to `held`, but their gradient is not."""
    arguments = kernels, queries.contiguous(), keys.contiguous(), picks.contiguous(), held
    products: Tensor = _Products.apply(*arguments)  # type: ignore[no-untyped-call]
    return products


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: PickKernels,
        queries: Tensor,
        keys: Tensor,
        picks: Tensor,
        held: torch.dtype | None,
    ) -> Tensor:
        keys, out = keys.to(held or keys.dtype).float(), queries.new_empty(picks.shape)
        kernels.products(queries, keys, picks, out)
        ctx.kernels = kernels
        ctx.save_for_backward(queries, keys, picks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """A key's gradient is gathered from its picks, once sorted, so that no sum is atomic."""
        queries, keys, picks = ctx.saved_tensors
        each, picks, weights = picks.shape[1], picks.flatten(), gradient.contiguous().flatten()
        d_queries, d_keys = torch.empty_like(queries), torch.empty_like(keys)
        starts = torch.arange(0, len(picks) + 1, each, device=picks.device)
        ctx.kernels.weighted_sums(keys, (picks, starts), weights, d_queries)

        picked, order = picks.int().sort(stable=True)
        every_key = torch.arange(len(keys) + 1, dtype=picked.dtype, device=picks.device)
        by_key = order // each, torch.searchsorted(picked, every_key)
        ctx.kernels.weighted_sums(queries, by_key, weights.index_select(0, order), d_keys)
        return None, d_queries, d_keys, None, None
