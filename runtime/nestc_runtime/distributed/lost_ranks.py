"""Finds the rank that a failed collective was really waiting for.

The peer that a rank was talking to may itself have been waiting for another. So the ranks that are
alive hold a roll call in the group's store, and the first to finish it speaks for all.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from nestc_runtime.core import internals
from nestc_runtime.devices import Accelerator
from nestc_runtime.errors import NetworkError

ROLL_CALL_SECONDS = 2.0
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.1
_UNUSED_TAG = 1 << 20
_MOST_NAMED = 8


class Watchdog:
    """Calls `give_up`, on a thread of its own, once a collective has taken too long.

    NCCL's `wait()` only orders streams, so the host hangs later, in some wait for the device.
    """

    def __init__(
        self, device: Accelerator, timeout: timedelta, give_up: Callable[[], None]
    ) -> None:
        self._seconds = timeout.total_seconds()
        self._pending: deque[tuple[float, dist.Work]] = deque()
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(device, give_up), name="nestc-watchdog", daemon=True
        )
        self._thread.start()

    def watch(self, work: dist.Work) -> None:
        self._pending.append((time.monotonic() + self._seconds, work))

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, device: Accelerator, give_up: Callable[[], None]) -> None:
        device.driver.set_device(device.location)
        while not self._stopped.wait(_WATCH_SECONDS):
            with suppress(RuntimeError):  # a device that has failed says so to whoever waits for it
                while self._pending and self._pending[0][1].is_completed():
                    self._pending.popleft()
            if self._pending and time.monotonic() > self._pending[0][0]:
                give_up()
                return


def explain_failure(
    group: dist.ProcessGroup, backend: str, peer: int | None, error: Exception, timeout: timedelta
) -> NetworkError:
    """Only gloo fails because of a peer. NCCL and HCCL raise when they cannot start or launch."""
    if backend == "gloo" and not isinstance(error, dist.DistBackendError):
        stalled = "timed out" in str(error).lower() or "timeout" in str(error).lower()
        return explain_loss(group, peer, timeout if stalled else None)
    return NetworkError(
        f"{backend} failed on rank {group.rank()}: {str(error).strip()}\n"
        "help: `nestc doctor --ranks 2` tests the collectives, and NCCL_DEBUG=INFO says more. "
        "Common causes are a small /dev/shm and a wrong NCCL_SOCKET_IFNAME or HCCL_SOCKET_IFNAME"
    )


def explain_loss(
    group: dist.ProcessGroup, peer: int | None, timeout: timedelta | None
) -> NetworkError:
    """`peer` is the rank whose transfer failed, if known, and `timeout` is given if it ran out."""
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    suspects = others if peer is None else [peer]
    verdicts: list[str] = []
    waited = None if timeout is None else f"{timeout.total_seconds():g}"

    def describe(absent: list[int], waited: str | None) -> str:
        # A rank that is merely busy in the user's loop misses the roll call too.
        ranks = [rank for rank in absent if rank in suspects] or absent or suspects
        if waited:
            return (
                f"{_named(ranks)} did not answer within {waited} s; "
                "if it is only slow, raise the Trainer's `timeout` or NESTC_TIMEOUT"
            )
        return f"the connection to {_named(ranks)} was lost; look for the cause in its own output"

    def ask() -> None:
        with suppress(KeyError, RuntimeError):  # a group that torch did not make has no store
            store = internals.store_of_group(group)
            if waited:  # this rank has hung up, so the others see only a lost connection
                store.set("nestc/waited", waited)
            absent = _roll_call(store, group.rank(), others)
            heard = store.get("nestc/waited").decode() if store.check(["nestc/waited"]) else None
            verdict = describe(absent, heard)
            verdicts.append(store.compare_set("nestc/verdict", "", verdict).decode())

    # The store may live in the very rank that has stopped.
    caller = threading.Thread(target=ask, name="nestc-roll-call", daemon=True)
    caller.start()
    caller.join(2 * ROLL_CALL_SECONDS)
    return NetworkError(verdicts[0] if verdicts else describe([], waited))


def hang_up(group: dist.ProcessGroup, connected: Sequence[int]) -> None:
    """Frees the ranks that wait for this one: gloo drops all its connections at a timeout."""
    for peer in set(connected) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _roll_call(store: dist.Store, rank: int, others: list[int]) -> list[int]:
    """Those absent when time is up, or when only one is."""
    store.append("nestc/present", f"{rank} ")  # type: ignore[attr-defined]
    store.add("nestc/alive", 1)
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    while time.monotonic() < deadline and not store.check(["nestc/verdict"]):
        if store.add("nestc/alive", 0) >= len(others):
            break
        time.sleep(_POLL_SECONDS)
    return sorted(set(others) - set(map(int, store.get("nestc/present").split())))


def _named(ranks: list[int]) -> str:
    *rest, last = [*map(str, ranks[:_MOST_NAMED]), *["another"] * (len(ranks) > _MOST_NAMED)]
    return f"rank {', '.join(rest)} or {last}" if rest else f"rank {last}"
