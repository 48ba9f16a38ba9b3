"""Corrects what Triton's interpreter gets wrong and its compiler gets right."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nestc_runtime.core.internals import wrap_tensor_patching


def correct_interpreter() -> None:
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    builder.cast_impl = _rounding_to_even(builder.cast_impl)
    builder.create_dot = _widening_bfloat16(builder.create_dot)
    wrap_tensor_patching(interpreter, _with_ranges)


def _rounding_to_even(cast: Callable[..., Any]) -> Callable[..., Any]:
    """It truncates float32 to bfloat16."""

    def corrected(builder: Any, value: Any, to: Any) -> Any:
        if not (value.dtype.scalar.is_fp32() and to.scalar.is_bf16()):
            return cast(builder, value, to)
        rounded = torch.from_numpy(np.array(value.data)).bfloat16()
        return type(value)(rounded.view(torch.uint16).numpy(), to.scalar)

    return corrected


def _widening_bfloat16(dot: Callable[..., Any]) -> Callable[..., Any]:
    """It multiplies the bits of bfloat16 as whole numbers."""

    def corrected(builder: Any, left: Any, right: Any, total: Any, *rest: Any) -> Any:
        if left.dtype.scalar.is_bf16():
            left, right = (builder.cast_impl(each, total.dtype) for each in (left, right))
        return dot(builder, left, right, total, *rest)

    return corrected


def _with_ranges(patch: Callable[..., None]) -> Callable[..., None]:
    """Triton 3.6 gives `range` its bounds by a conversion that numpy 2.4 refuses."""

    def corrected(tensor: Any, *rest: Any) -> None:
        patch(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    return corrected
