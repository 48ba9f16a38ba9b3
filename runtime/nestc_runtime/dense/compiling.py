"""What the dense graph does differently under `torch.compile` and `torch.export`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from nestc_runtime.core.internals import disable_dynamo, is_dynamo_imported

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def uncompiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps `torch.compile` out of what launches a package's kernels, or loops over tiles.

    It is as `torch.compiler.disable`, which would spend a second on importing the compiler.
    """
    disabled: Callable[Parameters, Result] = disable_dynamo(function)

    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return (disabled if is_dynamo_imported() else function)(*arguments, **keywords)

    return with_own_code(run, function)


def with_own_code(
    wrapper: Callable[Parameters, Result], function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """As `functools.wraps`. Dynamo keeps graphs by code object, and gives up on one with many."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)


def is_exporting() -> bool:
    """Whether a graph is being traced. An older torch says so under `torch.compile` too."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
