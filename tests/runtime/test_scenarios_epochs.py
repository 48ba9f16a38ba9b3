"""However the batches are dealt to ranks and epochs, each is one step of the plain loop."""

import pytest
import torch

from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import (
    after,
    assert_same_state,
    global_batches,
    program,
    shares,
    split,
    state_of,
)

OPTIMIZERS = {"sparse": "adam", "dense": "adam"}  # both count steps
PROGRAM = program(**OPTIMIZERS)


def indices(steps):
    return [step.index for step in steps]


def test_ranks_with_five_three_and_no_batches_all_take_five_steps():
    batches = global_batches(5)
    halves = [split(batch, [6, 6]) for batch in batches[:3]]
    given = [[first for first, _ in halves] + batches[3:], [second for _, second in halves], []]

    def body(trainer):
        first = trainer.state_dict()
        steps = [(step.index, step.samples) for step in trainer.train(given[trainer.rank])]
        assert steps == [(index, 12) for index in range(5)]
        assert_same_state(state_of(trainer), after(first, batches, **OPTIMIZERS))

    on_ranks(build(PROGRAM, lookahead=2, micro_batches=2), 3, body)


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", range(4))
def test_an_epoch_of_any_length_takes_that_many_steps(lookahead):
    batches = global_batches(10)

    def body(trainer):
        first, mine = trainer.state_dict(), shares(batches, 2)[trainer.rank]
        for start, stop in [(0, 0), (0, 1), (1, 3), (3, 10)]:
            assert indices(trainer.train(mine[start:stop])) == list(range(start, stop))
        assert_same_state(state_of(trainer), after(first, batches, **OPTIMIZERS))

    on_ranks(build(PROGRAM, lookahead=lookahead), 2, body, device=hostile(lookahead))


class Rewinding:
    """A loader that is its own iterator, as one with persistent workers in effect is."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        self.rest = iter(self.batches)
        return self

    def __next__(self):
        return next(self.rest)


def test_a_loader_that_returns_one_iterator_trains_every_epoch():
    batches = global_batches(4)
    loader = Rewinding(batches)
    with build(PROGRAM, lookahead=2).Trainer() as trainer:
        first = trainer.state_dict()
        assert [i for _ in range(3) for i in indices(trainer.train(loader))] == list(range(12))
        assert_same_state(state_of(trainer), after(first, batches * 3, **OPTIMIZERS))


def test_evaluating_between_epochs_changes_nothing():
    batches = global_batches(6)

    def body(trainer):
        first, mine = trainer.state_dict(), shares(batches, 2)[trainer.rank]
        list(trainer.train(mine[:3]))
        trainer.evaluate(mine)
        list(trainer.train(mine[3:]))
        assert_same_state(state_of(trainer), after(first, batches, **OPTIMIZERS))

    on_ranks(build(PROGRAM), 2, body)


def trained(package, batches_by_rank, seed=0):
    def body(trainer):
        list(trainer.train(batches_by_rank[trainer.rank]))
        return state_of(trainer)

    return on_ranks(package, len(batches_by_rank), body, seed)[0]


@pytest.mark.slow
def test_one_global_batch_gives_the_same_weights_however_it_is_shared():
    package, (batch,) = build(PROGRAM), global_batches(1, samples=4)
    alone, *others = (
        trained(package, [[share] for share in split(batch, sizes)])
        for sizes in ([4], [2, 2], [1, 1, 1, 1], [3, 1])
    )
    for state in others:
        assert_same_state(state, alone)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_bits_and_another_does_not():
    package = build(PROGRAM, lookahead=2, micro_batches=3, cluster="keys")
    first, again, other = (trained(package, shares(global_batches(4), 3), s) for s in (7, 7, 8))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    for name in ("users.weight", "hidden.weight"):
        assert (other[name] != first[name]).all()
