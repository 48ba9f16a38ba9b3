"""Where matrix products may round their factors, and where they may not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from nestc_runtime.core.internals import is_any_autocast_enabled
from nestc_runtime.core.tensors import map_tensors, tensors_in
from nestc_runtime.dense.compiling import with_own_code

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_float32(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps autocast out of an operation that needs float32, or has its own backward pass."""

    def widened(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if not is_any_autocast_enabled():
            return function(*arguments, **keywords)
        with torch.autocast(tensors_in(arguments)[0].device.type, enabled=False):
            return function(*map_tensors(_widen, arguments), **keywords)

    return with_own_code(widened, function)


@contextmanager
def allowing_tf32(wanted: bool) -> Iterator[None]:
    """Turns on torch's setting for CUDA, which is the whole process's, and then puts it back."""
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9 there are two settings. Setting the older sets both, but it cannot be read
    # once only the newer has been set.
    before = getattr(matmul, "fp32_precision", None)
    if not wanted or (matmul.allow_tf32 if before is None else before == "tf32"):
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if before is not None:
            matmul.fp32_precision = before


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
