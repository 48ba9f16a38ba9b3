"""The scheduler's plans: right, as small as they can be, and what the program asked for."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest

from nestc.compiler import compile_program, plan_for
from nestc.prover import prove
from nestc_dsl import parse
from nestc_runtime.plan import Kind, format_plan, format_wait, read_plan
from tests.support.plans import FORMS, golden_plan, probe_text, refutation, reread, without_wait

every_form = pytest.mark.parametrize("form", FORMS)
GOLDEN_PLANS = sorted(Path(__file__).parents[1].glob("golden/**/*.plan"))


@every_form
def test_golden_plan_and_its_proof(form, golden):
    golden(f"plans/{form}.plan", format_plan(golden_plan(form)))
    invariant = "\n".join(prove(golden_plan(form)).invariant)
    golden(f"plans/{form}.invariant", invariant + "\n")


@pytest.mark.parametrize("path", GOLDEN_PLANS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_wait_is_needed_and_is_the_one_suggested(path):
    plan = read_plan(path)
    assert plan.waits
    for wait in plan.waits:
        counterexample = refutation(without_wait(plan, wait))
        assert counterexample, f"`{format_wait(wait)}` is not needed"
        assert counterexample.missing_wait == wait
        assert f"`{format_wait(wait)}`" in counterexample.help
        assert {wait.waiter, wait.target} <= {event.operation for event in counterexample.events}


@every_form
def test_every_slot_is_needed(form):
    plan = golden_plan(form)
    for buffer, size in plan.slots.items():
        if size > 1:
            counterexample = refutation(replace(plan, slots={**plan.slots, buffer: size - 1}))
            overlaps_late = buffer == "grads" and plan.of_kind(Kind.LATE)  # or it could wait
            mend = "wait dense.0[t] for late[t-1]" if overlaps_late else f"slots {buffer} {size}"
            if buffer == "raw":  # or the host would wait for the device
                assert counterexample.missing_wait.waiter.kind is Kind.READ
            else:
                assert counterexample.help.endswith(f"`{mend}`")


@pytest.mark.parametrize("form", ["ahead1", "ahead2_micro2", "stale1"])
def test_taking_each_suggestion_mends_a_plan_with_no_waits(form):
    plan = replace(golden_plan(form), waits=())
    while counterexample := refutation(plan):
        assert counterexample.missing_wait not in (None, *plan.waits)
        plan = replace(plan, waits=(*plan.waits, counterexample.missing_wait))
    assert set(reread(plan).waits) >= set(golden_plan(form).waits)


@pytest.mark.parametrize(
    ("lookahead", "micro_batches", "staleness", "clip_norm"),
    list(itertools.product([0, 1, 3], [1, 5], [0, 1, 3], ["none", 1])),
)
def test_any_settings_give_a_proved_plan(lookahead, micro_batches, staleness, clip_norm):
    asked = {"lookahead": lookahead, "micro_batches": micro_batches, "staleness": staleness}
    plan = plan_for(parse(probe_text(**asked, clip_norm=clip_norm)))
    assert refutation(plan) is None
    assert (plan.micro_batches, plan.staleness) == (micro_batches, staleness)


@every_form
def test_the_summary_gives_back_the_settings(form):
    summary = compile_program(parse(probe_text(**FORMS[form]))).summary
    for setting in {"lookahead", "micro_batches", "staleness"} & FORMS[form].keys():
        assert summary[setting] == FORMS[form][setting]
