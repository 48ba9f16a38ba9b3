"""A sample of the mutant study, and checks that its instruments can tell right from wrong."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

from nestc_runtime.plan import Keys, Kind, Plan, read_plan
from tests.prover.mutation.study import trials
from tests.prover.mutation.trials import Bench, Outcome
from tests.support.plans import edited, golden_plan, refutation

EXAMPLES = Path(__file__).parents[3] / "examples" / "plans"


@pytest.fixture
def bench():
    return Bench("ahead2_micro2")


@functools.cache
def example(name):
    return read_plan(EXAMPLES / f"{name}.plan")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["early", "groups_clip", "evict2_stale1", "resident"])
def test_verdicts_agree_with_what_running_the_mutants_does(form):
    done = list(trials(form, count=14, orders=1))
    assert not "\n\n".join(str(trial) for trial in done if trial.is_fault)
    assert {trial.outcome is Outcome.EXACT for trial in done} == {True, False}


@pytest.mark.slow
def test_each_example_does_what_its_verdict_says(bench):
    assert bench.hostile(example("dual_buffer"), seed=0) is Outcome.EXACT
    outcomes = {
        "prefetch_without_sync": Outcome.WRONG,
        "late_writeback": Outcome.WRONG,
        "update_inside_window": Outcome.POISONED,
        "collectives_in_two_orders": Outcome.DEADLOCK,
        "slot_reused_too_soon": Outcome.POISONED,
    }
    found = {name: bench.replay(example(name), refutation(example(name))) for name in outcomes}
    assert found == outcomes


@pytest.mark.slow
def test_a_late_writeback_needs_both_its_keys_and_its_order(bench):
    plan = example("late_writeback")
    counterexample = refutation(plan)
    in_every_batch = Keys(used=frozenset(range(-3, 3)))
    assert bench.replay(plan, replace(counterexample, keys=in_every_batch)) is Outcome.EXACT
    assert (
        bench.replay(plan, replace(counterexample, events=(), missing_wait=None)) is Outcome.EXACT
    )
    assert any(bench.hostile(plan, seed) is Outcome.WRONG for seed in range(8))


def test_two_sums_into_one_buffer_are_a_race_though_either_order_gives_the_same(bench):
    plan = edited(golden_plan("ahead2_micro2"), ("dense.1[t] on compute", "dense.1[t] on other"))
    while (counterexample := refutation(plan)).missing_wait.target.kind is not Kind.DENSE:
        plan = replace(plan, waits=(*plan.waits, counterexample.missing_wait))
    assert bench.replay(plan, counterexample) is Outcome.RACE


def test_reading_a_row_while_it_changes_is_a_race_though_staleness_allows_either_order():
    rows, update = "  rows.1[t+1] on comm\n", "  update[t] on sparse\n"
    plan = edited(golden_plan("both_stale1"), (rows, ""), (update, update + rows))
    assert Bench("both_stale1").replay(plan, refutation(plan)) is Outcome.RACE


def test_the_oracle_holds_a_stale_plan_to_its_bound():
    bench = Bench("stale1")
    assert bench.hostile(golden_plan("stale1"), seed=0) is Outcome.EXACT
    assert bench.hostile(golden_plan("ahead1_micro2_stale2"), seed=0) is Outcome.WRONG


@pytest.mark.slow
@pytest.mark.parametrize("form", ["evict2_stale1", "evict3_stale2"])
def test_the_oracle_sees_a_renewed_row_that_is_read_as_evicted(form, monkeypatch):
    bench = Bench(form)
    assert bench.hostile(golden_plan(form), seed=0) is Outcome.EXACT
    monkeypatch.setattr(Plan, "renewals_seen", 0)
    assert bench.hostile(golden_plan(form), seed=0) is Outcome.WRONG
