"""Keeps autocast out of the operations that need float32, or have a backward pass of their own."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from nestc_runtime.core.internals import is_any_autocast_enabled
from nestc_runtime.core.tensors import map_tensors, tensors_in

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_float32(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def widened(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if not is_any_autocast_enabled():
            return function(*arguments, **keywords)
        with torch.autocast(tensors_in(arguments)[0].device.type, enabled=False):
            return function(*map_tensors(_widen, arguments), **keywords)

    return widened


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
