"""The pipeline is invisible from the user's loop."""

import copy
import itertools
import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from nestc_runtime.errors import BatchError, StateError, StepError
from tests.support.ranks import build, gloo_groups, hostile, on_ranks
from tests.support.reference import (
    Reference,
    after,
    assert_same_state,
    global_batches,
    program,
    shares,
    state_of,
)

OPTIMIZERS = {"sparse": "adam", "dense": "adam"}
BATCHES = global_batches(6)
HALVES = shares(BATCHES, 2)


SCHEDULES = {
    "no lookahead": {"lookahead": 0},
    "early rows": {"lookahead": 3, "early_rows": "true"},
}


@pytest.fixture(scope="module", params=SCHEDULES)
def package(request):
    return build(program(**OPTIMIZERS), micro_batches=2, **SCHEDULES[request.param])


@pytest.fixture(scope="module")
def deep():
    return build(program(**OPTIMIZERS), lookahead=2)


def assert_holds(trainer, first, batches):
    assert trainer.steps == len(batches)
    assert_same_state(state_of(trainer), after(first, batches, **OPTIMIZERS))


def test_calls_inside_the_loop_see_exactly_the_steps_yielded(package):
    def body(trainer):
        plain, mine = Reference(trainer.state_dict(), **OPTIMIZERS), HALVES[trainer.rank]
        for step, batch in zip(trainer.train(iter(mine)), BATCHES, strict=True):
            assert [float(step.loss)] == pytest.approx(plain.train([batch]), abs=1e-5)
            if step.index in (0, 3):
                assert_same_state(state_of(trainer), plain.state())
            if step.index in (1, 3):
                assert trainer.evaluate(mine[:1]) == pytest.approx(plain.metrics(BATCHES[:1]))
            if step.index == 4:
                (outputs,) = trainer.predict(mine[:1])
                torch.testing.assert_close(outputs, plain.outputs(mine[0]))
        assert_same_state(state_of(trainer), plain.state())

    on_ranks(package, 2, body, device=hostile(1))


def test_weights_loaded_inside_the_loop_replace_the_rows_in_flight(package):
    def body(trainer):
        first = trainer.state_dict()
        plain = Reference(first, **OPTIMIZERS)
        for step in trainer.train(HALVES[trainer.rank]):
            plain.train([BATCHES[step.index]])
            if step.index == 2:
                trainer.load_state_dict(first)
                plain.model.load_state_dict(first)
        assert_same_state(state_of(trainer), plain.state())

    on_ranks(package, 2, body, device=hostile(2))


def test_after_a_break_the_same_iterator_goes_on_with_the_batches_read_ahead(package):
    def body(trainer):
        first, batches = trainer.state_dict(), iter(HALVES[trainer.rank])
        for stop in (1, 2, 5):
            for step in trainer.train(batches):
                if step.index + 1 == stop:
                    break
            if stop != 2:  # so that one `train` directly follows a break
                assert_holds(trainer, first, BATCHES[:stop])
        assert len(list(trainer.train(batches))) == 1
        assert_holds(trainer, first, BATCHES)

    on_ranks(package, 2, body, device=hostile(3))


def test_batches_read_ahead_stay_with_their_own_iterator(deep):
    with deep.Trainer() as trainer:
        first, early, late = trainer.state_dict(), iter(BATCHES[:3]), iter(BATCHES[3:])
        for batches in [early, late] * 3:
            next(trainer.train(batches))
        assert_holds(trainer, first, [BATCHES[place] for place in (0, 3, 1, 4, 2, 5)])


@pytest.mark.parametrize(
    "loader",
    [list, lambda batches: DataLoader(batches, None, num_workers=1, persistent_workers=True)],
    ids=["list", "persistent workers"],
)
def test_after_a_break_a_loader_starts_again(deep, loader):
    batches = loader(BATCHES)
    with deep.Trainer() as trainer:
        first = trainer.state_dict()
        for _ in range(2):
            next(trainer.train(batches))
        assert_holds(trainer, first, [BATCHES[0]] * 2)


def test_a_loader_may_be_endless_and_may_refill_its_tensors(deep):
    def refilling():
        prices = torch.empty(12)
        for batch in itertools.cycle(BATCHES):
            yield batch | {"price": prices.copy_(batch["price"])}

    with deep.Trainer() as trainer:
        first = trainer.state_dict()
        list(itertools.islice(trainer.train(refilling()), 4))
        assert_holds(trainer, first, BATCHES[:4])


@pytest.mark.parametrize("device", [lambda: "cpu", hostile()], ids=["cpu", "hostile"])
def test_the_caller_s_autocast_and_inference_mode_do_not_reach_a_step(deep, device):
    with deep.Trainer(device=device()) as trainer, torch.autocast("cpu"):
        first = trainer.state_dict()
        with torch.inference_mode():
            trainer.evaluate(BATCHES)
        for _ in trainer.train(BATCHES[:3]):
            with torch.inference_mode():
                state = state_of(trainer)
    assert_same_state(state, after(first, BATCHES[:3], **OPTIMIZERS))


def test_a_bad_batch_fails_at_its_own_step_and_training_can_go_on_without_it(package):
    def body(trainer):
        first, mine, yielded = trainer.state_dict(), copy.deepcopy(HALVES[trainer.rank]), []
        if trainer.rank == 1:
            del mine[3]["price"]
        batches = iter(mine)
        with pytest.raises(BatchError, match=r"^step 3, rank 1: the batch has no input `price`"):
            yielded.extend(step.index for step in trainer.train(batches))
        assert yielded == [0, 1, 2]
        assert_holds(trainer, first, BATCHES[:3])
        list(trainer.train(batches))
        assert_holds(trainer, first, BATCHES[:3] + BATCHES[4:])

    on_ranks(package, 2, body, device=hostile(4))


def test_a_loader_s_exception_comes_at_its_own_step_and_the_other_rank_hears_of_it(deep):
    def failing():
        yield from HALVES[0][:2]
        raise OSError("the disk is gone")

    def body(trainer):
        first = trainer.state_dict()
        with pytest.raises((OSError, StepError)[trainer.rank], match="the disk is gone"):
            list(trainer.train((failing(), HALVES[1])[trainer.rank]))
        assert_holds(trainer, first, BATCHES[:2])

    on_ranks(deep, 2, body)


def test_a_loss_that_is_not_finite_changes_no_weight(deep):
    overflowing = BATCHES[2] | {"price": torch.full((12,), 3e38)}

    def body(trainer):
        first = trainer.state_dict()
        with pytest.raises(StepError, match=r"^step 2, rank 0: the loss is (inf|nan)"):
            list(trainer.train(shares([*BATCHES[:2], overflowing, BATCHES[3]], 2)[trainer.rank]))
        assert_holds(trainer, first, BATCHES[:2])

    on_ranks(deep, 2, body)


def test_one_rank_can_read_the_loss_while_the_other_stands_still(deep):
    was_read = [threading.Event() for _ in BATCHES]

    def body(trainer):
        steps = []
        for step in trainer.train(HALVES[trainer.rank]):
            if trainer.rank == 0:
                steps.append((float(step.loss), step.loss))
                was_read[step.index].set()
            assert was_read[step.index].wait(30)
        assert all(read == float(kept) for read, kept in steps)

    on_ranks(deep, 2, body)


@pytest.mark.parametrize("device", [lambda: "cpu", hostile(5)], ids=["cpu", "hostile"])
def test_the_user_s_own_collective_is_safe_in_the_loop(deep, device):
    join, groups = gloo_groups(2), []

    def body(trainer):
        first, own = trainer.state_dict(), join(trainer.rank)
        groups.append(own)
        for step in trainer.train(HALVES[trainer.rank]):
            total = torch.tensor([step.index + trainer.rank])
            dist.all_reduce(total, group=own)
            assert total.item() == 2 * step.index + 1
        assert_holds(trainer, first, BATCHES)

    on_ranks(deep, 2, body, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logit.bais": torch.zeros(1)}, "did you mean `logit.bias`"),
        ({"logit.bias": torch.zeros(2)}, r"`logit.bias` must have shape \[1\], not \[2\]"),
        ({"logit.bias": [0.0]}, "must be a tensor"),
        ({}, "the weights lack `.*`; pass strict=False"),
    ],
)
def test_weights_that_do_not_fit_are_refused_whole(deep, change, message):
    with deep.Trainer() as trainer:
        first = trainer.state_dict()
        with pytest.raises(StateError, match=message):
            trainer.load_state_dict({"users.weight": first["users.weight"] + 1} | change)
        torch.testing.assert_close(trainer.state_dict(), first, rtol=0, atol=0)


def test_closing_in_the_middle_of_a_loop_ends_every_thread(deep):
    before = set(threading.enumerate())
    with deep.Trainer() as trainer:
        steps = trainer.train(BATCHES)
        next(steps)
    trainer.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(StepError, match="closed"):
        next(steps)
