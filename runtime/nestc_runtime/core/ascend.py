"""Keeps a random crash of triton-ascend's compiler from ending a run.

In release 3.2.0, the program that lowers a kernel reads an entry of a hash map after growing the
map has freed it (`parseLoopRegionIterArg` in its OffsetAnalysis.cpp). Any loop with an accumulator
can get there. The program then crashes or writes the usual code, depending on where that process's
heap happens to lie, so another process is likely to succeed.
"""

import functools
from collections.abc import Callable
from subprocess import CalledProcessError
from typing import Any

LOWERING_ATTEMPTS = 8  # one crashes about 3% of the time, for the worst kernels


@functools.cache
def retry_crashed_lowering() -> None:
    """Does nothing under any other Triton."""
    from triton.backends import backends

    if "ascend" not in backends:
        return
    # Importing this class from its module would give a second copy, which no launch uses.
    compiler = backends["ascend"].compiler
    add_stages = compiler.add_stages

    def add_retried_stages(self: Any, stages: dict[str, Any], *rest: Any, **named: Any) -> None:
        add_stages(self, stages, *rest, **named)
        if "ttadapter" in stages:
            stages["ttadapter"] = functools.partial(_retried, stages["ttadapter"])

    compiler.add_stages = add_retried_stages


def _retried(lower: Callable[..., str], *arguments: Any) -> str:
    for _ in range(LOWERING_ATTEMPTS - 1):
        try:
            return lower(*arguments)
        except CalledProcessError as error:
            if error.returncode > 0:  # it refused the kernel; a signal gives a negative code
                raise
    return lower(*arguments)
