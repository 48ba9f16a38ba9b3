"""Gives TorchRec's `InteractionArch` a host kernel like that of the language's `dot_interaction`.

That layer multiplies out a whole square of products for each sample and keeps a triangle, which
takes a CPU several times as long as the products that it keeps.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import is_any_autocast_enabled
from nestc_runtime.core.jit import arrays, host_kernel
from nestc_runtime.core.simd import dot, load, store
from nestc_runtime.core.threads import Kernel, parallel_for
from nestc_runtime.fused.packing import Matrix

_LAYER = "torchrec.models.dlrm", "InteractionArch"


def use_host_interactions(module: nn.Module) -> None:
    """Changes such layers in place, but not a subclass, or one that has been changed already."""
    for layer in module.modules():
        if (type(layer).__module__, type(layer).__name__) == _LAYER and _keeps_every_pair(layer):
            vars(layer).setdefault("forward", partial(_forward, layer))


def _keeps_every_pair(layer: Any) -> bool:
    every_pair = torch.triu_indices(layer.F + 1, layer.F + 1, 1)
    return bool(layer.F > 0 and every_pair.equal(layer.triu_indices.cpu()))


def _forward(layer: Any, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
    dense, sparse = dense_features, sparse_features
    is_plain = all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in (dense, sparse))
    fits = dense.ndim == 2 and sparse.shape == (len(dense), layer.F, dense.shape[1])
    forward: Callable[..., Tensor] = partial(type(layer).forward, layer)
    if is_plain and fits and not is_any_autocast_enabled():
        forward = _Interaction.apply
    return forward(dense, sparse)


class _Interaction(torch.autograd.Function):
    """`[samples, dim + pairs]`: the dense vector, and then every pair's dot product."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor) -> Tensor:
        samples, features, dim = sparse.shape
        ctx.save_for_backward(dense, sparse)
        out = dense.new_empty(samples, dim + features * (features + 1) // 2)
        _launch(_kernels(dim)[0], dense, sparse, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        dense, sparse = ctx.saved_tensors
        dim = dense.shape[1]
        if torch.is_grad_enabled():  # a second derivative is wanted, which the kernel lacks
            vectors = torch.cat([dense[:, None], sparse], 1)
            rows, columns = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1)
            square = gradient.new_zeros(len(dense), vectors.shape[1], vectors.shape[1])
            square[:, rows, columns] = gradient[:, dim:]
            of_vectors = (square + square.mT) @ vectors
            return gradient[:, :dim] + of_vectors[:, 0], of_vectors[:, 1:]
        results = dense.new_empty(dense.shape), sparse.new_empty(sparse.shape)
        _launch(_kernels(dim)[1], dense, sparse, gradient, *results)
        return results


def _launch(kernel: Kernel, dense: Tensor, sparse: Tensor, *others: Tensor) -> None:
    samples, features, dim = sparse.shape
    given = arrays(*(tensor.contiguous() for tensor in (dense, sparse, *others)))
    parallel_for(kernel, features * features * dim // 2, samples, *given)


@cache
def _kernels(dim: int) -> tuple[Kernel, Kernel]:
    """The forward and the backward pass, for vectors whose width is a constant of their code."""

    @host_kernel
    def forward(first: int, stop: int, dense: Matrix, sparse: Matrix, out: Matrix) -> None:
        n = sparse.shape[1]
        for sample in range(first, stop):
            vectors, pair = sample * n * dim, sample * out.shape[1] + dim
            a = load(dense, sample * dim, dim)
            store(out, pair - dim, a)
            for i in range(n):
                for j in range(i, n):
                    store(out, pair, dot(a, load(sparse, vectors + j * dim, dim)))
                    pair += 1
                a = load(sparse, vectors + i * dim, dim)

    @host_kernel
    def backward(
        first: int,
        stop: int,
        dense: Matrix,
        sparse: Matrix,
        gradient: Matrix,
        of_dense: Matrix,
        of_sparse: Matrix,
    ) -> None:
        n = sparse.shape[1]
        for sample in range(first, stop):
            vectors, pairs = sample * n * dim, sample * gradient.shape[1] + dim
            total = load(gradient, pairs - dim, dim)
            for j in range(n):
                total += load(gradient, pairs + j, 1) * load(sparse, vectors + j * dim, dim)
            store(of_dense, sample * dim, total)
            for i in range(n):
                total = load(gradient, pairs + i, 1) * load(dense, sample * dim, dim)
                pair = pairs + n + i - 1  # that of the first sparse vector with this one
                for j in range(i):
                    total += load(gradient, pair, 1) * load(sparse, vectors + j * dim, dim)
                    pair += n - 2 - j
                for j in range(i + 1, n):
                    pair += 1
                    total += load(gradient, pair, 1) * load(sparse, vectors + j * dim, dim)
                store(of_sparse, vectors + i * dim, total)

    return forward, backward
