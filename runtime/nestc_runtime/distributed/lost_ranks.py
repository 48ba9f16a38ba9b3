"""Finds the rank that a failed collective was really waiting for.

The peer that a rank was talking to may itself have been waiting for another. So the ranks that are
alive hold a roll call in the group's store, and the first to finish it speaks for all.
"""

import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from nestc_runtime.errors import NetworkError

ROLL_CALL_SECONDS = 2.0
_POLL_SECONDS = 0.02
_UNUSED_TAG = 1 << 20
_MOST_NAMED = 8


def explain_loss(
    group: dist.ProcessGroup, peer: int | None, error: Exception, timeout: timedelta
) -> NetworkError:
    """`peer` is the rank whose transfer failed, if the collective tells."""
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    suspects = others if peer is None else [peer]
    stalled = "timed out" in str(error).lower() or "timeout" in str(error).lower()
    _hang_up(group, others)
    verdicts: list[str] = []

    def describe(absent: list[int]) -> str:
        # A rank that is merely busy in the user's loop misses the roll call too.
        ranks = [rank for rank in absent if rank in suspects] or absent or suspects
        if stalled:
            return (
                f"{_named(ranks)} did not answer within {timeout.total_seconds():g} s; "
                "if it is only slow, raise the Trainer's `timeout` or NESTC_TIMEOUT"
            )
        return f"the connection to {_named(ranks)} was lost; look for the cause in its own output"

    def ask() -> None:
        with suppress(AttributeError, RuntimeError):  # a bare backend has no store
            store = group.get_group_store()
            verdict = describe(_roll_call(store, group.rank(), others))
            verdicts.append(store.compare_set("nestc/verdict", "", verdict).decode())

    # The store may live in the very rank that has stopped.
    caller = threading.Thread(target=ask, name="nestc-roll-call", daemon=True)
    caller.start()
    caller.join(2 * ROLL_CALL_SECONDS)
    return NetworkError(verdicts[0] if verdicts else describe([]))


def _hang_up(group: dist.ProcessGroup, others: list[int]) -> None:
    """Frees the ranks that wait for this one: gloo drops all its connections at a timeout."""
    for peer in others:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _roll_call(store: dist.Store, rank: int, others: list[int]) -> list[int]:
    """Those absent when time is up, or when only one is."""
    store.set(f"nestc/alive/{rank}", "")
    store.add("nestc/alive", 1)
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    while time.monotonic() < deadline and not store.check(["nestc/verdict"]):
        if store.add("nestc/alive", 0) >= len(others):
            break
        time.sleep(_POLL_SECONDS)
    return [other for other in others if not store.check([f"nestc/alive/{other}"])]


def _named(ranks: list[int]) -> str:
    *rest, last = [*map(str, ranks[:_MOST_NAMED]), *["another"] * (len(ranks) > _MOST_NAMED)]
    return f"rank {', '.join(rest)} or {last}" if rest else f"rank {last}"
