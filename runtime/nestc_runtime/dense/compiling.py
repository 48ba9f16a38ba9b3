"""Keeps `torch.compile` out of what launches a package's kernels, or loops over tiles."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def uncompiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """As `torch.compiler.disable`, which would spend a second on importing the compiler."""
    disabled: Callable[Parameters, Result] = _disable_dynamo(function)

    @functools.wraps(function)
    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return run
