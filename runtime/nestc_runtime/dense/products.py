"""Dot products between vectors of one width."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nestc_runtime.dense.compiling import is_exporting, uncompiled
from nestc_runtime.dense.precision import in_float32


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


@in_float32
def dot_interaction(vectors: Sequence[Tensor]) -> Tensor:
    """Every pair's dot product, in the order of `torch.triu_indices(n, n, 1)`."""
    stacked = torch.stack(list(vectors), dim=1)
    if is_exporting():  # `_triangle` must not cache a trace's tensors
        n = len(vectors)
        cells = [row * n + column for row, column in combinations(range(n), 2)]
        return torch.bmm(stacked, stacked.mT).flatten(1)[:, cells]
    products: Tensor = _Pairs.apply(stacked)  # type: ignore[no-untyped-call]
    return products


def fm(vectors: Sequence[Tensor]) -> Tensor:
    """The sum of every pair's dot product, in linear time.

    Each vector meets the sum of those before it. The usual `(sum² - sum of squares) / 2` cancels
    to noise when one vector is much larger than the rest.
    """
    before, products = vectors[0], torch.zeros_like(vectors[0])
    for vector in vectors[1:]:
        products = torch.addcmul(products, before, vector)
        before = before + vector
    return products.sum(1, keepdim=True)


@uncompiled
@cache
def _triangle(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's cell in a flat n by n matrix, and each cell's pair (any, on the diagonal)."""
    rows, columns = torch.triu_indices(n, n, 1)
    pairs = rows.new_zeros(n, n)
    pairs[rows, columns] = pairs[columns, rows] = torch.arange(len(rows))
    return (rows * n + columns).to(device), pairs.flatten().to(device)


class _Pairs(torch.autograd.Function):
    """The products are symmetric, so their gradient takes one matrix product and no scatter."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> Tensor:
        ctx.save_for_backward(stacked)
        cells, _ = _triangle(stacked.shape[1], stacked.device)
        return torch.bmm(stacked, stacked.mT).flatten(1).index_select(1, cells)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (stacked,) = ctx.saved_tensors
        n = stacked.shape[1]
        _, pairs = _triangle(n, stacked.device)
        square = gradient.contiguous().index_select(1, pairs).unflatten(1, (n, n))
        square.diagonal(dim1=1, dim2=2).zero_()
        return torch.bmm(square, stacked)
