"""Shares a host kernel's loop among torch's threads, of which there are `torch.get_num_threads()`.

Such a kernel begins `def kernel(first, stop, ...)`, and works on the places from `first` up to
`stop`. No place may read what another writes. The result then has the same bits however the places
are shared out, and so on any number of threads.

The threads are those of torch's own OpenMP library. They spin for a while after each of torch's
operations, so a second pool would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import torch

from nestc_runtime.core import internals

Kernel = Callable[..., None]
FLOATS_A_THREAD = 2**18  # reading fewer takes less time than handing them to a thread


def in_parallel(floats: int) -> Callable[[Kernel], Kernel]:
    """Makes a kernel take `count` in place of `first, stop`. One place costs about `floats`."""
    return lambda kernel: partial(parallel_for, kernel, floats)


def threads_for(floats: int, count: int) -> int:
    """How many threads `count` places are worth, if each costs about `floats`."""
    return max(min(torch.get_num_threads(), count, count * floats // FLOATS_A_THREAD), 1)


def parallel_for(kernel: Kernel, floats: int, count: int, *arguments: object) -> None:
    """Runs a kernel on the places below `count`, with as many threads as that work is worth."""
    if (threads := threads_for(floats, count)) == 1:
        kernel(0, count, *arguments)
        return
    edges = [count * thread // threads for thread in range(threads + 1)]
    shares = iter(list(pairwise(edges)))  # the GIL hands each to one thread
    failures: list[BaseException] = []

    def take_shares() -> None:
        try:
            for first, stop in shares:
                kernel(first, stop, *arguments)
        except BaseException as failure:  # it cannot pass through OpenMP's frames
            failures.append(failure)

    # The whole team is woken, since OpenMP would end the threads that a smaller one leaves out.
    _fork_and_join()(_call, take_shares, torch.get_num_threads(), 0)
    if failures:
        raise failures[0]


def release_threads() -> None:
    """Ends this thread's idle OpenMP threads. Its next parallel operation starts new ones.

    Each thread has its own, and GNU's library lets none spin once they outnumber the cores. Every
    kernel on another thread would then have to wake those that it shares its loop with.
    """
    if pause := getattr(ctypes.CDLL(internals.torch_library), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)  # older libraries lack it


_OMP_PAUSE_SOFT = 1
_Callback = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Callback(lambda work: work())


@cache
def _fork_and_join() -> Callable[..., None]:
    """What `#pragma omp parallel` compiles to. It releases the GIL until all threads are done."""
    signature = ctypes.CFUNCTYPE(None, _Callback, ctypes.py_object, ctypes.c_uint, ctypes.c_uint)
    return signature(("GOMP_parallel", ctypes.CDLL(internals.torch_library)))
