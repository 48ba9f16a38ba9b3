"""`balance = tokens` evens out the work, and shows in nothing else."""

import numpy as np
import pytest
import torch

from nestc.compiler import compile_program, plan_for
from nestc_dsl import parse
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.errors import BatchError, PlanError
from nestc_runtime.plan import Kind, format_plan
from nestc_runtime.routing.balancing import assign_by_cost
from nestc_runtime.routing.clustering import split
from nestc_runtime.training.stages import STAGES
from tests.support import reference
from tests.support.next_item import BALANCED, LONGEST, PLAIN, batch_of, program
from tests.support.ranks import build, hostile, on_ranks

LONG = """
    pipeline long_lists
    input history : ids(max = 1024)
    table items (rows = 60, dim = 64)
    graph { state = hstu(items[history], layers = 2, heads = 2) }
    output user = last(state)
    loss sampled_softmax(state, items, history, negatives = 128)
"""


def log_normal(*shape, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(128), 1, shape).clip(1, 1024).astype(int)


def work(lengths):
    """Multiply-adds of `LONG`'s forward pass: five matrices a layer, attention, and the logits."""
    return lengths * (2 * (5 * 64 * 64 + 64 * lengths) + 129 * 64)


def excess(loads):
    return (loads.max(-1) / loads.mean(-1) - 1).max()


@pytest.mark.slow
def test_the_costliest_of_16_ranks_is_near_the_mean(monkeypatch):
    """On the real pipeline, counting the lists that reach each rank's dense passes."""
    lengths, loads, compute = log_normal(3, 16, 32), {}, STAGES[Kind.DENSE]

    def count(task, batch, weights, **buffers):
        part = batch.get()[task.micro_batch]
        loads.setdefault(id(weights), np.zeros(3))[task.batch] += work(
            part.lengths["history"].on_host.numpy()
        ).sum()
        part.samples.resize_(0)  # the arithmetic itself would take a minute
        compute(task, batch=batch, weights=weights, **buffers)

    def train(trainer):
        return list(trainer.train(batch_of(step[trainer.rank]) for step in lengths))

    monkeypatch.setitem(STAGES, Kind.DENSE, count)
    on_ranks(build(LONG, balance="tokens", micro_batches=2, shard="rows"), 16, train)
    dealt, given = np.stack([*loads.values()], 1), work(lengths).sum(2)
    assert dealt.sum(1).tolist() == given.sum(1).tolist()
    assert excess(dealt) <= 0.024 and excess(given) > 0.3


@pytest.mark.parametrize("run", [1, 2, 4])
def test_a_deal_is_even_however_the_samples_came_and_keeps_runs_whole(run):
    for seed in range(50):
        costs = work(log_normal(16 * 32 - 1, seed=seed)).astype(float)
        costs = np.sort(costs) if seed % 2 and run == 1 else costs
        hands = assign_by_cost(costs, run, 16)
        assert excess(np.bincount(hands, costs)) <= 0.024
        assert (hands == hands[np.arange(len(hands)) // run * run]).all()


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("samples", [0, 1, 5, 201])
def test_micro_batches_are_within_one_run_of_an_even_share(samples, clustered):
    costs = np.sort(work(log_normal(samples))).astype(float)
    keys = [Jagged(torch.arange(samples) // 9, torch.arange(samples + 1))] * clustered
    order, cuts = split(samples, 2, 4, keys, costs)
    assert sorted(order) == list(range(samples)) and len(cuts) == 5
    for part in np.split(order, cuts[1:-1]):
        assert costs[part].sum() <= costs.sum() / 4 + 2 * costs.max(initial=0)
        assert {*part} == {each for each in range(samples) if each // 2 in part // 2}


@pytest.mark.slow
@pytest.mark.parametrize("device", [lambda: "cpu", hostile()], ids=["cpu", "hostile"])
def test_predictions_and_metrics_are_those_of_each_ranks_own_batches(device):
    text = program("fuxi") + "output states = state"
    own = [
        [batch_of([9, 9, 0, 8, 12, 7]), batch_of([1]), batch_of([5, 6, 7, 2], seed=1)],
        [],
        [batch_of([2, 3], seed=2), batch_of(torch.zeros(0, dtype=torch.int64))],
    ]

    def body(trainer):
        return list(trainer.predict(own[trainer.rank])), trainer.evaluate(own[trainer.rank])

    found = on_ranks(build(text, **BALANCED), 3, body, device=device)
    assert [len(outputs) for outputs, _ in found] == [3, 0, 2]
    torch.testing.assert_close(found, on_ranks(build(text, **PLAIN), 3, body))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: good | {"history": (good["history"][0] + 60, good["history"][1])}, "has id"),
        (lambda good: batch_of([3]), "rank 2's share begins at sample 5, which splits"),
    ],
)
def test_a_bad_batch_stops_every_rank_at_its_step_and_is_blamed_on_its_giver(spoil, cause):
    good = batch_of([LONGEST, 2, 5, 7])

    def body(trainer):
        own, done = [good] * 9, []
        own[2] = spoil(good) if trainer.rank == 1 else good
        with pytest.raises(BatchError, match=cause) as caught:
            done.extend(step.index for step in trainer.train(own))
        return done, str(caught.value)

    package = build(program("hstu", negatives=", group = 2"), **BALANCED)
    for done, message in on_ranks(package, 3, body):
        assert done == [0, 1] and message.startswith("step 2")
        assert ("step 2, rank 1: " in message) == (cause == "has id")


def test_batch_norm_sees_the_same_runs():
    text = program("hstu").replace("items[past]", "normed")
    text = text.replace("state =", "normed = batch_norm(items[past], group = 3)\nstate =")
    data = [batch_of(torch.randint(LONGEST, (14,), generator=torch.manual_seed(n))) for n in (0, 1)]
    own = list(zip(*(reference.split(batch, [9, 0, 5]) for batch in data), strict=True))

    def train(own):
        return lambda trainer: list(trainer.train(own[trainer.rank])) and trainer.state_dict()

    (expected,) = on_ranks(build(text, **PLAIN), 1, train([data]))
    found, _, _ = on_ranks(build(text, **BALANCED | {"cluster": "none"}), 3, train(own))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_plan_by_hand_must_balance_if_the_program_does(tmp_path):
    text, path = program("hstu"), tmp_path / "mine.plan"
    path.write_text(format_plan(plan_for(parse(text))))
    with pytest.raises(PlanError, match="has no `balance` operation"):
        build(text, path, balance="tokens")
    path.write_text(format_plan(plan_for(parse(text, overrides={"balance": "tokens"}))))
    assert compile_program(parse(text), path).summary["balance"] == "tokens"
