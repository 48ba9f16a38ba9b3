"""Chooses among torch's float32 matrix products by shape alone, so that every run agrees.

`torch.mm` goes to MKL, which uses only 256-bit vectors on AMD's processors. oneDNN uses the widest
on all of them, but compiles for each new shape, and costs more for each call.
"""

from functools import cache

import torch
from torch import Tensor

from nestc_runtime.core import internals

_WORTH_A_CALL = 2**20  # multiplications


def product(x: Tensor, weight: Tensor, steady: bool, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. It is `steady` if its shape will recur."""
    if steady and _suits_onednn(x, weight):
        return _onednn_product(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def add_weight_gradient(total: Tensor, x: Tensor, gradient: Tensor, steady: bool) -> None:
    """`total += gradient.T @ x`."""
    if x.dtype != total.dtype:
        total += gradient.T @ x
    elif steady and _suits_onednn(x, total):
        total += _onednn_product(gradient.T, x.T)
    else:
        total.addmm_(gradient.T, x)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    large = x.is_cpu and len(x) * weight.numel() >= _WORTH_A_CALL
    return large and x.dtype == torch.float32 and _has_wide_onednn()


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = internals.onednn_linear(x, weight, bias, "none", [], "")
    return result


@cache
def _has_wide_onednn() -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and hasattr(internals, "onednn_linear")
