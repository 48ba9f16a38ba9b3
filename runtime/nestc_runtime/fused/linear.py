"""Gives a user's `nn.Linear` layers the matrix products that generated layers have."""

from typing import Any

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import is_any_autocast_enabled
from nestc_runtime.fused.matmul import product


def use_host_products(module: nn.Module) -> None:
    """Changes the module's plain linear layers in place. Their weights and hooks stay."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self._suits_kernel(input):
            return super().forward(input)
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        result: Tensor = _Product.apply(rows, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return result if input.ndim == 2 else result.view(*input.shape[:-1], -1)

    def _suits_kernel(self, x: Tensor) -> bool:
        """The kernel checks nothing, so whatever is unusual or wrong is left to torch."""
        weight = self.weight
        is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        is_float = x.dtype == weight.dtype == torch.float32 and not is_any_autocast_enabled()
        is_on_host = x.is_cpu and weight.is_cpu
        fits = is_plain and x.shape[-1:] == weight.shape[1:] and x.numel() * weight.numel() > 0
        return fits and is_float and is_on_host


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        # Only torch's own product has a second derivative.
        multiply = nn.functional.linear if torch.is_grad_enabled() else product
        gradient = gradient.contiguous()
        return (
            multiply(gradient, weight.T) if of_x else None,
            multiply(gradient.T, x.T) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
