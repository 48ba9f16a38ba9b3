"""The scheduler's own plans, timed from costs, against what can be worked out by hand."""

import functools

import pytest

from nestc.simulator.costs import work_from
from nestc.simulator.estimate import predict
from nestc.simulator.events import Resource
from nestc.simulator.prediction import Simulator
from nestc_dsl import load
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Kind, parse_plan
from nestc_runtime.plan.timeline.breakdown import Category

FIVE_STAGES = ("prefetch", "h2d", "route", "retrieve", "dense")


@functools.cache
def plan_of(**settings):
    overrides = {"early_rows": "false"} | {key: str(value) for key, value in settings.items()}
    return Simulator().stages(load("examples/clicks.nest", overrides)).plan


def timed(plan, **costs):
    return predict(plan, work_from({Kind(key): ms for key, ms in costs.items()}, plan))


def test_unpipelined_is_the_sum_of_the_stages():
    lookup = {"prefetch": 2, "h2d": 3, "route": 5, "retrieve": 7, "writeback": 11}
    exchange = {"rows": 13, "gradients": 17, "allreduce": 19}
    plan = plan_of(lookahead=0, micro_batches=1)
    prediction = timed(plan, dense=23, update=29, **lookup, **exchange)
    assert prediction.step_ms == pytest.approx(129)
    parts = {Category.DENSE: 23, Category.LOOKUP: 28, Category.EXCHANGE: 49, Category.UPDATE: 29}
    assert prediction.breakdown.shares == pytest.approx(dict.fromkeys(Category, 0) | parts)


@pytest.mark.parametrize(("lookahead", "micro_batches"), [(1, 1), (1, 4), (3, 2)])
@pytest.mark.parametrize("slowest", FIVE_STAGES)
def test_the_slowest_stage_sets_the_pace(slowest, lookahead, micro_batches):
    costs = dict.fromkeys(FIVE_STAGES, 99) | {slowest: 100}
    prediction = timed(plan_of(lookahead=lookahead, micro_batches=micro_batches), **costs)
    assert prediction.step_ms == pytest.approx(100)
    assert prediction.busy[prediction.limit] == pytest.approx(100)


@pytest.mark.parametrize("lookahead", [0, 1, 2])
@pytest.mark.parametrize("micro_batches", [1, 2, 4, 8])
def test_one_nth_of_the_exchange_is_exposed(micro_batches, lookahead):
    plan = plan_of(lookahead=lookahead, micro_batches=micro_batches)
    prediction = timed(plan, dense=100, rows=24, gradients=40)
    assert prediction.step_ms == pytest.approx(100 + 64 / micro_batches)
    assert prediction.breakdown.shares[Category.EXCHANGE] == pytest.approx(64 / micro_batches)


def test_exchanges_share_one_link():
    plan = plan_of(lookahead=1, micro_batches=4)
    prediction = timed(plan, dense=10, route=30, rows=40, gradients=50, allreduce=60)
    assert (prediction.step_ms, prediction.limit) == (pytest.approx(180), Resource.NETWORK)


def test_staleness_hides_the_exchange_of_rows():
    assert timed(plan_of(staleness=1, micro_batches=1), dense=100, rows=30).step_ms < 130


def test_no_costs_take_no_time():
    prediction = timed(plan_of(lookahead=0, micro_batches=1))
    assert (prediction.step_ms, prediction.limit) == (0, None)


def test_streams_share_a_resource_evenly():
    plan = parse_plan(
        "dense.0[t] on a\nupdate[t] on b\nwait yield[t] for dense.0[t]\nyield[t] on host"
    )
    dense, update, _ = plan.operations
    work = {dense: [{Resource.CPU: 10}], update: [{Resource.CPU: 2}, {Resource.NETWORK: 3}]}
    first = predict(plan, work).timeline.between(0, 0)
    assert [first.find(0, each, 0).end for each in (update, dense)] == pytest.approx([7, 12])


def test_a_deadlock_is_reported():
    plan = parse_plan("wait dense.0[t] for update[t]\ndense.0[t] on a\nupdate[t] on a")
    with pytest.raises(PlanError, match="deadlocks"):
        timed(plan, dense=1)
