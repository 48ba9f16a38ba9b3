"""A chain's matrix products: by the host's kernel for float32 on a CPU, and otherwise by torch."""

import torch
from torch import Tensor

from nestc_runtime.fused.gemm import multiply


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    if not _suits_kernel(x):
        return torch.nn.functional.linear(x, weight, bias)
    out = x.new_empty(len(x), len(weight))
    multiply(x, weight.T, out if bias is None else out.copy_(bias), add=bias is not None)
    return out


def add_weight_gradient(total: Tensor, x: Tensor, gradient: Tensor) -> None:
    """`total += gradient.T @ x`."""
    if x.dtype != total.dtype:
        total += gradient.T @ x
    elif _suits_kernel(x):
        multiply(gradient.T, x, total, add=True)
    else:
        total.addmm_(gradient.T, x)


def _suits_kernel(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32
