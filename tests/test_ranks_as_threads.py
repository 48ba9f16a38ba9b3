"""A rank that fails ends a test with its own error, and leaves no peer waiting for it."""

import threading

import pytest

from tests.support import ranks
from tests.support.ranks import build, on_ranks, outcomes_on_ranks

PROGRAM = """
pipeline threads
input user : id
table users (rows = 5, dim = 4)
loss mse(users[user], 1)
"""


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("run", [on_ranks, outcomes_on_ranks])
def test_the_first_error_is_raised_and_the_waiting_peer_is_freed(run, failing, monkeypatch):
    if run is outcomes_on_ranks:
        monkeypatch.setattr(ranks, "GRACE_SECONDS", 0.1)
    freed = threading.Event()

    def body(trainer):
        if trainer.rank == failing:
            raise KeyError("the cause")
        try:
            trainer.state_dict()
        finally:
            freed.set()

    with pytest.raises(KeyError, match="the cause"):
        run(build(PROGRAM), 2, body)
    assert freed.wait(60)


def test_a_rank_that_cannot_start_is_reported():
    devices = ["cpu", "abacus"]
    with pytest.raises(Exception, match="abacus"):
        on_ranks(build(PROGRAM), 2, lambda trainer: None, device=devices.pop)


def test_ranks_that_all_fail_each_keep_their_own_error():
    def body(trainer):
        raise KeyError(trainer.rank)

    outcomes = outcomes_on_ranks(build(PROGRAM), 2, body)
    assert [outcome.exception().args for outcome in outcomes] == [(0,), (1,)]
