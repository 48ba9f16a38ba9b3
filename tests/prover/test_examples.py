"""examples/plans: one right plan, and the same with each well-known mistake."""

from pathlib import Path

import pytest

from nestc_runtime.plan import read_plan
from tests.support.plans import refutation, without_wait

EXAMPLES = Path(__file__).parents[2] / "examples" / "plans"
WRONG = {
    "prefetch_without_sync": "batch t can read a stale row",
    "late_writeback": "batch t can read a stale row",
    "update_inside_window": "update[t] runs before all the gradients are in",
    "collectives_in_two_orders": "two ranks can issue their collectives in different orders",
    "slot_reused_too_soon": "a slot of `cache` can be reused too soon",
}


def test_every_example_is_tested():
    assert {path.stem for path in EXAMPLES.iterdir()} == {"dual_buffer", *WRONG}


def test_the_right_plan_is_proved_and_needs_all_its_waits():
    plan = read_plan(EXAMPLES / "dual_buffer.plan")
    assert refutation(plan) is None
    assert all(refutation(without_wait(plan, wait)) for wait in plan.waits)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_plan_is_refuted_for_its_own_mistake(name, golden):
    counterexample = refutation(read_plan(EXAMPLES / f"{name}.plan"))
    assert counterexample.summary == WRONG[name]
    golden(f"plans/{name}.txt", f"{counterexample}\n")


def test_a_late_writeback_needs_a_key_that_is_present_absent_present():
    found = refutation(read_plan(EXAMPLES / "late_writeback.plan")).to_json()
    assert found["key"] == {"used_by": [-2, 0], "not_used_by": [-1]}
    order = [(event["operation"], event["batch"]) for event in found["order"]]
    assert order == [("update", -2), ("retrieve", 0), ("writeback", -2), ("rows.0", 0)]
    lines = (EXAMPLES / "late_writeback.plan").read_text().splitlines()
    for event in found["order"]:
        assert lines[event["line"] - 1].strip().startswith(event["operation"])
    assert found["missing_wait"] == "wait retrieve[t+1] for writeback[t-1]"
