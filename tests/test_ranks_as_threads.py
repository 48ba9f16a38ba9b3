"""Ranks that are threads do not break each other, and one that fails leaves no peer waiting."""

import ast
import gc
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


def test_a_rank_may_parse_a_kernel_while_another_is_parsing():
    """Hypothesis leaves a callback in the garbage collector, where threads can then switch."""
    halfway, overtaken, parsing = threading.Event(), threading.Event(), threading.local()

    def let_the_other_in(phase, details):
        if getattr(parsing, "first", False) and not halfway.is_set():
            halfway.set()
            overtaken.wait(0.3)

    def body(trainer):
        if trainer.rank == 0:
            source = "x = f(g(h(1)))\n" * 5_000  # enough objects to start a collection
            while not halfway.wait(0.01):  # none starts while another thread is in the midst of one
                gc.collect(0)
                parsing.first = True
                statements = len(ast.parse(source).body)
                parsing.first = False
            return statements
        assert halfway.wait(60)
        tree = ast.parse("y = 2")
        overtaken.set()
        return len(tree.body)

    gc.callbacks.append(let_the_other_in)
    try:
        assert on_ranks(build(PROGRAM), 2, body) == [5_000, 1]
    finally:
        gc.callbacks.remove(let_the_other_in)
