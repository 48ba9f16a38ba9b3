"""Makes and ends torch's process groups."""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from nestc_runtime.core import internals
from nestc_runtime.core.slurm import adopt_srun_variables
from nestc_runtime.devices import Accelerator, Device
from nestc_runtime.devices.vendors import identity_of
from nestc_runtime.errors import NetworkError, warn

GRACE_SECONDS = 5.0  # for each part of shutting down after an exception
# torch's watchdog ends the process that it runs in, so it must be later than nestc's own.
WATCHDOG_MARGIN = timedelta(seconds=60)
_LATEST = "nestc/attempts"
_POLL_SECONDS = 0.05


def new_group(device: Device | None, timeout: timedelta) -> dist.ProcessGroup | None:
    """A group of all the ranks, or None if there is only one.

    gloo connects every pair of ranks at the start only if it is to carry a device's exchange.
    """
    adopt_srun_variables()
    backend = for_user = _backend_of(device)
    if device and backend != "gloo":  # the user's own collectives may be on either kind of tensor
        for_user = f"cpu:gloo,{device.location.type}:{backend}"
    with _joining(backend), nullcontext() if device and backend == "gloo" else _lazy_gloo():
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            start_default_group(for_user, timeout)
            atexit.register(_leave_default_group, os.getpid())
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        if isinstance(device, Accelerator) and backend != "gloo":
            _use_gloo_if_shared(device, timeout)
    backend = _backend_of(device)
    with _joining(backend), nullcontext() if device else _lazy_gloo():
        group: dist.ProcessGroup = dist.new_group(None, _group_timeout(backend, timeout), backend)
    return group


def job_size() -> int:
    """How many ranks `new_group` will find."""
    adopt_srun_variables()
    if dist.is_initialized():
        return dist.get_world_size()
    return max(int(os.environ.get("WORLD_SIZE", "1")), 1)


def new_subgroup(parts: Sequence[range], backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Divides all the ranks into these parts, and gives the group of this rank's."""
    with _joining(backend):
        own: dist.ProcessGroup = dist.new_subgroups_by_enumeration(
            [list(part) for part in parts], _group_timeout(backend, timeout), backend
        )[0]
    return own


def delay_torch_watchdog(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """For a group of the user's. NCCL ignores an operation's timeout, and goes by its group's."""
    if isinstance(group, dist.ProcessGroup):
        internals.set_group_timeout(timeout + WATCHDOG_MARGIN, group)


def abort(groups: Sequence[dist.ProcessGroup]) -> None:
    """Ends the groups and their kernels. NCCL's ordinary shutdown would wait for other ranks."""
    for group in groups:
        finishes_in_grace(partial(_abort, group))


def is_unwinding() -> bool:
    """Whether an exception is on its way up or Python is exiting, perhaps on this rank alone."""
    return sys.exception() is not None or not threading.main_thread().is_alive()


def finishes_in_grace(work: Callable[[], None]) -> bool:
    """Does the work on another thread, and stops waiting for it after `GRACE_SECONDS`."""
    worker = threading.Thread(target=work, name="nestc-shutdown", daemon=True)
    try:
        worker.start()
    except RuntimeError:  # Python 3.12 starts no thread once it is exiting
        work()
        return True
    worker.join(GRACE_SECONDS)
    return not worker.is_alive()


def never_free(inherited: object) -> None:
    """In a forked child, freeing a group would wait for threads that only the parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _abort(group: dist.ProcessGroup) -> None:
    with suppress(AssertionError, RuntimeError, ValueError):  # it has failed or ended already
        internals.abort_process_group(group)


def _backend_of(device: Device | None) -> str:
    return device.backend if isinstance(device, Accelerator) else "gloo"


def _group_timeout(backend: str, timeout: timedelta) -> timedelta:
    return timeout if backend == "gloo" else timeout + WATCHDOG_MARGIN


def _use_gloo_if_shared(device: Accelerator, timeout: timedelta) -> None:
    """NCCL refuses two ranks on one GPU. gloo takes tensors on a GPU too, by way of the host."""
    store, rank = internals.default_store(), dist.get_rank()
    if any_two_alike(store, rank, dist.get_world_size(), identity_of(device.location), timeout):
        device.backend = "gloo"
        warn(
            "some ranks share a GPU, so all exchange through host memory, which is slow; "
            "for speed, start one rank for each GPU"
        )


@contextmanager
def _joining(backend: str) -> Iterator[None]:
    try:
        with _starting_patient_threads() if backend == "gloo" else nullcontext():
            yield
    except (RuntimeError, ValueError) as error:
        raise NetworkError(f"cannot join the other ranks over {backend}: {error}") from error


@contextmanager
def _lazy_gloo() -> Iterator[None]:
    """From torch 2.8 on, a group made in here connects two ranks only when they first talk."""
    with ExitStack() as restoring:
        if "TORCH_GLOO_LAZY_INIT" not in os.environ:
            os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
            restoring.callback(os.environ.pop, "TORCH_GLOO_LAZY_INIT")
        yield


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started here inherit Linux's batch policy, and so preempt none when they wake.

    gloo's reading thread spins while a sender holds the socket's lock. If it has just taken that
    sender's core, it spins for a whole time slice.
    """
    with ExitStack() as restoring:
        with suppress(AttributeError, OSError):  # not Linux, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _leave_default_group(owner: int) -> None:
    """At exit. The other ranks may not be exiting, so nothing here may wait for them."""
    if (world := dist.group.WORLD) is not None:
        if os.getpid() == owner:
            abort([world])
        else:
            never_free(world)


def start_default_group(backend: str, timeout: timedelta) -> None:
    """Starts torch's default group so that it also works after torchrun has restarted the job.

    torchrun keeps one store for all its attempts. A rank that is quicker than another would read
    that one's address from the attempt before, and fail to connect. TORCHELASTIC_RESTART_COUNT
    cannot tell the attempts apart, since it differs between hosts, so the ranks agree on a number
    of their own.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    own = store_of_this_attempt(store, rank, size, timeout)
    dist.init_process_group(backend, timeout=timeout, store=own, rank=rank, world_size=size)


def store_of_this_attempt(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.Store:
    """A part of the store that is empty, however far any earlier attempt came."""
    if rank:
        return _follow(store, size, timeout.total_seconds())
    attempt = _attempt(store, store.add(_LATEST, 1))
    attempt.wait(["all here"])
    attempt.set("begun", "")
    return attempt


def any_two_alike(store: dist.Store, rank: int, size: int, own: str, timeout: timedelta) -> bool:
    """Whether two ranks have given the same text. All must call it, and none needs a group."""
    turn = store.add(f"nestc/comparisons/{rank}", 1)
    votes = dist.PrefixStore(f"nestc/comparison-{turn}", store)
    votes.add("alike", int(votes.add(f"text/{own}", 1) > 1))
    if votes.add("here", 1) == size:
        votes.set("all here", "")
    votes.wait(["all here"], timeout)
    return votes.add("alike", 0) > 0


def _follow(store: dist.Store, size: int, seconds: float) -> dist.Store:
    """Signs up for the latest attempt, and for any later one, until rank 0 begins one of them."""
    deadline, seen, joined = time.monotonic() + seconds, 0, None
    while joined is None or not joined.check(["begun"]):
        if (latest := store.add(_LATEST, 0)) != seen:
            seen, attempt = latest, _attempt(store, latest)
            joined = None if attempt.check(["begun"]) else attempt
            if joined is not None and joined.add("here", 1) == size - 1:
                joined.set("all here", "")
        elif time.monotonic() > deadline:
            raise RuntimeError(f"not all came within {seconds:g} s")
        time.sleep(_POLL_SECONDS)
    return joined


def _attempt(store: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(f"nestc/attempt-{number}", store)
