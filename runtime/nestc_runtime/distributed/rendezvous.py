"""Starts torch's default group so that it also works after torchrun has restarted the job.

torchrun keeps one store for all its attempts. A rank that is quicker than another would read that
one's address from the attempt before, and fail to connect. TORCHELASTIC_RESTART_COUNT cannot tell
the attempts apart, since it differs between hosts, so the ranks agree on a number of their own.
"""

import time
from datetime import timedelta

import torch.distributed as dist

_LATEST = "nestc/attempts"
_POLL_SECONDS = 0.05


def start_default_group(backend: str, timeout: timedelta) -> None:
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
