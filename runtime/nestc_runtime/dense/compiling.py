"""Keeps `torch.compile` out of what launches a package's kernels, or loops over tiles."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nestc_runtime.core.internals import disable_dynamo, is_dynamo_imported

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def uncompiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """As `torch.compiler.disable`, which would spend a second on importing the compiler."""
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
