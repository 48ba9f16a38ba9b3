"""Ranks that torchrun has restarted meet in a store that still holds the attempts before."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from nestc_runtime.distributed.groups import store_of_this_attempt


def meet(store, ranks, size, late=None):
    """Each of those ranks' count of all that have come to its part of the store."""

    def run(rank):
        time.sleep(0.2 * (rank == late))
        return store_of_this_attempt(store, rank, size, store.timeout).add("came", 1)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return [pool.submit(run, rank) for rank in ranks]


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize(("earlier", "size"), [([0, 1, 2], 3), ([0, 1], 2), ([0], 3), ([0, 1], 3)])
def test_all_meet_in_a_new_part_whatever_an_earlier_attempt_left(earlier, size, late):
    store, whole = dist.HashStore(), len(earlier) == size
    store.set_timeout(timedelta(seconds=30 if whole else 0.2))
    for outcome in meet(store, earlier, size):
        assert (
            outcome.exception() is None if whole else isinstance(outcome.exception(), RuntimeError)
        )
    store.set_timeout(timedelta(seconds=30))
    assert sorted(outcome.result() for outcome in meet(store, range(3), 3, late)) == [1, 2, 3]
