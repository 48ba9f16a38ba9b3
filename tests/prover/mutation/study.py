"""Holds the prover's verdict on each mutant against what happens when the mutant is run."""

from collections.abc import Iterator
from dataclasses import dataclass

from nestc.prover import Counterexample, Obligation
from nestc.prover.order import IssueOrder
from nestc_runtime.plan import Kind, format_plan
from tests.prover.mutation.mutator import Mutant, mutants
from tests.prover.mutation.trials import Bench, Outcome
from tests.support.plans import STUDIED, evicts, refutation

_ADDS_OR_CONSUMES = (Kind.DENSE, Kind.NORM, Kind.UPDATE, Kind.STEP, Kind.YIELD)


def _is_harmlessly_doubled(plan, counterexample):
    return any(
        sum(other.number == operation.number for other in plan.of_kind(operation.kind)) > 1
        for operation in (event.operation for event in counterexample.events)
        if operation.kind not in _ADDS_OR_CONSUMES
    )


def _key_goes_early(plan, counterexample):
    """It would go with `rows.0` if it were part of a sum, but the probe program has none."""
    used = counterexample.keys.used
    selections = (
        early.keys.shifted(event.batch)
        for early in plan.of_kind(Kind.EARLY)
        for event in counterexample.events
        if event.operation.name == "rows.0"
    )
    return any(keys.used <= used and keys.unused.isdisjoint(used) for keys in selections)


def _is_dense_again_after_the_window(plan, counterexample):
    if "runs twice" not in counterexample.summary:
        return False
    issue, again = IssueOrder(plan), counterexample.events[-1].operation
    readers = plan.of_kind(Kind.GRADIENTS, Kind.LATE, Kind.ALLREDUCE)
    return again.kind is Kind.DENSE and all(
        issue.time(o, 0) < issue.time(again, 0) for o in readers
    )


def _updates_only_a_cache(plan, counterexample):
    is_early = counterexample.obligation is Obligation.YIELD
    return (
        is_early
        and counterexample.events[0].operation.kind is Kind.UPDATE
        and not plan.tables.resident
    )


def _has_no_cached_table(form):
    """Its plan must still serve tables for which the device turns out to have no room."""
    return all(STUDIED[form].get(f"{table}.store") == "auto" for table in "ab")


def _concerns_the_cache(counterexample):
    copies = any(event.operation.kind.copies_rows for event in counterexample.events)
    return copies or counterexample.obligation is Obligation.FRESHNESS


EXCUSES = {
    "an update before the last yield that changes only a cache": _updates_only_a_cache,
    "a doubled dense pass whose gradients nothing reads": _is_dense_again_after_the_window,
    "a doubled operation that writes the same values again": _is_harmlessly_doubled,
    "`rows.0` is taken to read a key that `early` has sent": _key_goes_early,
}


@dataclass(frozen=True)
class Trial:
    mutant: Mutant
    counterexample: Counterexample | None
    outcome: Outcome  # of the counterexample's replay, if there is one
    unsteered: Outcome  # of the hostile orders, which on a wrong plan shows how much they can catch

    @property
    def is_unsound(self) -> bool:
        return self.counterexample is None and self.outcome is not Outcome.EXACT

    @property
    def is_cautious(self) -> bool:
        return self.counterexample is not None and self.outcome is Outcome.EXACT

    @property
    def excuse(self) -> str | None:
        """Why the prover may refuse this plan, although its counterexample did no harm."""
        if _has_no_cached_table(self.mutant.form) and _concerns_the_cache(self.counterexample):
            return "a fault in the cache, which a program of resident tables does not use"
        fits = (
            e for e, applies in EXCUSES.items() if applies(self.mutant.plan, self.counterexample)
        )
        return next(fits, None)

    @property
    def is_fault(self) -> bool:
        return self.is_unsound or (self.is_cautious and self.excuse is None)

    def __str__(self) -> str:
        mutant = self.mutant
        verdict = self.counterexample or "proved"
        head = f"{mutant.form}: {', '.join(mutant.changes)}{', mended' * mutant.mended}"
        return f"{head}\n{format_plan(mutant.plan)}{verdict}\nrunning it gave {self.outcome}"


def trials(form: str, count: int, seed: int = 0, orders: int = 3) -> Iterator[Trial]:
    """Every mutant is run in so many hostile orders, and its worst outcome counts."""
    bench = Bench(form)
    for number, mutant in enumerate(mutants(form, count, seed)):
        runs = (bench.hostile(mutant.plan, number * orders + n) for n in range(orders))
        unsteered = next((run for run in runs if run is not Outcome.EXACT), Outcome.EXACT)
        counterexample = refutation(mutant.plan, evicts(form))
        outcome = bench.replay(mutant.plan, counterexample) if counterexample else unsteered
        yield Trial(mutant, counterexample, outcome, unsteered)
