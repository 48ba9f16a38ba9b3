"""Each query's dot products with its own picks from a pool of keys, in a package's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nestc_runtime.dense.pick_kernels import PickKernels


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
