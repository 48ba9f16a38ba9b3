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

    @functools.wraps(function)
    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return (disabled if is_dynamo_imported() else function)(*arguments, **keywords)

    return run
