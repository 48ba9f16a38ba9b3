"""Shares a host kernel's loop among torch's threads, of which there are `torch.get_num_threads()`.

Such a kernel begins `def kernel(first, stop, ...)`, and works on the places from `first` up to
`stop`. No place may read what another writes. The result then has the same bits however the places
are shared out, and so on any number of threads.

The threads are those of torch's own OpenMP library. They spin for a while after each of torch's
operations, so a second pool would have to fight them for the cores.
"""

from collections.abc import Callable
from functools import partial

import torch
from numba.extending import is_jitted

from nestc_runtime.core.team import run_in_shares

Kernel = Callable[..., None]
FLOATS_A_THREAD = 2**17  # reading fewer takes less time than handing them to a thread


def in_parallel(floats: int) -> Callable[[Kernel], Kernel]:
    """Makes a kernel take `count` in place of `first, stop`. One place costs about `floats`."""
    return lambda kernel: partial(parallel_for, kernel, floats)


def threads_for(floats: int, count: int) -> int:
    """How many threads `count` places are worth, if each costs about `floats`."""
    return max(min(torch.get_num_threads(), count, count * floats // FLOATS_A_THREAD), 1)


def parallel_for(kernel: Kernel, floats: int, count: int, *arguments: object) -> None:
    """Runs a kernel on the places below `count`, with as many threads as that work is worth."""
    if (threads := threads_for(floats, count)) > 1 and is_jitted(kernel):
        run_in_shares(kernel, threads, count, arguments)
    else:
        kernel(0, count, *arguments)
