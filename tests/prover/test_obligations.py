"""Each obligation can fail, and says how. The mutant study checks the verdicts by running them."""

from dataclasses import replace

import pytest

from nestc.prover import Obligation, proof, prove
from nestc.prover.claims import Claim
from nestc.prover.freshness import find_invariant
from nestc.prover.induction import is_inductive
from nestc.scheduler.pipelining import with_waits
from nestc_runtime.plan import Buffer, Keys, Kind
from tests.support.plans import FORMS, edited, golden_plan, refutation, reread

STALE_FORMS = [form for form, settings in FORMS.items() if "staleness" in settings]


def changed(form, kind, **fields):
    """The last operation of that kind is changed, and every race is then ordered anew."""
    plan = golden_plan(form)
    old = plan.of_kind(kind)[-1]
    return rewired(plan, [replace(old, **fields) if o is old else o for o in plan.operations])


def dropped(form, kind):
    plan = golden_plan(form)
    return rewired(plan, [o for o in plan.operations if o.kind is not kind])


def doubled(form, kind):
    plan = golden_plan(form)
    return rewired(plan, [*plan.operations, replace(plan.of_kind(kind)[-1], primes=1)])


def moved(form, kind, before):
    plan = golden_plan(form)
    operations, operation = list(plan.operations), plan.of_kind(kind)[-1]
    operations.remove(operation)
    operations.insert(operations.index(plan.of_kind(before)[0]), operation)
    return rewired(plan, operations)


def rewired(plan, operations):
    slots = {buffer: size + 2 for buffer, size in plan.slots.items()}
    return reread(with_waits(replace(plan, operations=tuple(operations), slots=slots, waits=())))


def with_line(form, line):
    return edited(golden_plan(form), ("staleness", f"{line}\nstaleness"))


WRONG = [
    (Obligation.ORDER, lambda: dropped("serial", Kind.H2D)),
    (Obligation.ORDER, lambda: moved("serial", Kind.INDEX, before=Kind.ROUTE)),
    (Obligation.FROZEN_WINDOW, lambda: dropped("window", Kind.STEP)),
    (Obligation.FROZEN_WINDOW, lambda: doubled("window", Kind.GRADIENTS)),
    (Obligation.FROZEN_WINDOW, lambda: changed("serial", Kind.STEP, lead=-2)),
    (Obligation.FROZEN_WINDOW, lambda: moved("serial", Kind.WRITEBACK, before=Kind.UPDATE)),
    (Obligation.FROZEN_WINDOW, lambda: moved("ahead1_micro2_clip", Kind.ALLREDUCE, Kind.NORM)),
    (Obligation.YIELD, lambda: changed("serial", Kind.YIELD, lead=-1)),
    (Obligation.FRESHNESS, lambda: dropped("serial", Kind.RETRIEVE)),
    (Obligation.FRESHNESS, lambda: dropped("serial", Kind.WRITEBACK)),
    (Obligation.FRESHNESS, lambda: dropped("stale1", Kind.SYNC)),
    (Obligation.FRESHNESS, lambda: moved("ahead1", Kind.SYNC, before=Kind.UPDATE)),
    (Obligation.FRESHNESS, lambda: changed("ahead2_micro2", Kind.WRITEBACK, lead=-2)),
    (Obligation.FRESHNESS, lambda: changed("resident", Kind.UPDATE, lead=-1)),
    (Obligation.DEADLOCK, lambda: with_line("ahead1", "wait dense.0[t] for update[t]")),
    (Obligation.DEADLOCK, lambda: with_line("ahead1", "wait step[t] for step[t]")),
    (Obligation.RACES, lambda: replace(golden_plan("ahead1"), slots={Buffer.CACHE: 2})),
]


def test_golden_counterexamples(golden):
    found = [refutation(make()) for _, make in WRONG]
    assert [counterexample.obligation for counterexample in found] == [o for o, _ in WRONG]
    golden("plans/counterexamples.txt", "".join(f"{each}\n\n" for each in found))


def test_golden_proof(golden):
    golden("plans/proof.txt", f"{prove(golden_plan('ahead2_micro2'))}\n")


@pytest.mark.parametrize("form", STALE_FORMS)
def test_a_stale_plan_is_proved_at_its_bound_and_at_no_lower_one(form):
    plan = golden_plan(form)
    assert f"up to batch t-{plan.staleness + 1}, and no update is lost" in prove(plan).claim
    assert refutation(replace(plan, staleness=plan.staleness + 1)) is None
    for lower in range(plan.staleness):
        counterexample = refutation(replace(plan, staleness=lower))
        assert counterexample.summary == "batch t can read a stale row"
        assert counterexample.keys.used == {-1 - lower, 0}


@pytest.mark.parametrize(
    ("kind", "condition", "summary"),
    [
        (Kind.UPDATE, Keys(), "a row can be updated twice"),
        (Kind.UPDATE, Keys(unused=frozenset({1, -1})), "a row can go without its update"),
        (Kind.LATE, Keys(), "runs before all the gradients are in"),
    ],
)
def test_late_gradients_must_leave_each_row_one_whole_update(kind, condition, summary):
    assert summary in refutation(changed("early", kind, condition=condition)).summary


def test_no_staleness_excuses_a_lost_update():
    plan = replace(dropped("stale1", Kind.SYNC), staleness=8)
    assert refutation(plan).summary == "an update can be lost"


@pytest.mark.parametrize("form", ["ahead1", "ahead2_micro2", "ahead1_micro2_stale2"])
def test_sympy_accepts_the_invariant_and_nothing_that_says_less_of_a_place(form):
    plan = golden_plan(form)
    invariant = find_invariant(plan)
    assert is_inductive(plan, invariant)
    for place in {claim.place for claim in invariant}:
        assert not is_inductive(plan, [claim for claim in invariant if claim.place != place])


@pytest.mark.parametrize(
    "false",
    [Claim(Keys(), 0), Claim(Keys(frozenset({1})), 1)],
    ids=["a cache holds every key", "a cache is fresh before its sync"],
)
def test_sympy_rejects_a_false_claim(false):
    plan = golden_plan("ahead2_micro2")
    assert not is_inductive(plan, [*find_invariant(plan), false])


def test_a_fault_in_the_search_cannot_prove_a_wrong_plan(monkeypatch):
    invariant = find_invariant(golden_plan("ahead1"))
    monkeypatch.setattr(proof, "find_invariant", lambda plan: invariant)
    with pytest.raises(AssertionError, match="the prover is at fault"):
        prove(moved("ahead1", Kind.SYNC, before=Kind.UPDATE))
