"""Holds the prover's verdict on each mutant against what happens when the mutant is run."""

from collections.abc import Iterator
from dataclasses import dataclass

from nestc.prover import Counterexample
from nestc_runtime.plan import Kind, format_plan
from tests.prover.mutation.mutator import Mutant, mutants
from tests.prover.mutation.trials import Bench, Outcome
from tests.support.plans import refutation

_ADDS_OR_CONSUMES = (Kind.DENSE, Kind.UPDATE, Kind.STEP, Kind.YIELD)


@dataclass(frozen=True)
class Trial:
    mutant: Mutant
    counterexample: Counterexample | None
    outcome: Outcome

    @property
    def is_unsound(self) -> bool:
        return self.counterexample is None and self.outcome is not Outcome.EXACT

    @property
    def is_cautious(self) -> bool:
        return self.counterexample is not None and self.outcome is Outcome.EXACT

    @property
    def excuse(self) -> str | None:
        """Why the prover may refuse this plan, although its counterexample did no harm."""
        plan, events = self.mutant.plan, self.counterexample.events
        for operation in (event.operation for event in events):
            twins = [o for o in plan.of_kind(operation.kind) if o.number == operation.number]
            if operation.kind not in _ADDS_OR_CONSUMES and len(twins) > 1:
                return "a doubled operation that only copies"
        return None

    @property
    def is_fault(self) -> bool:
        return self.is_unsound or (self.is_cautious and self.excuse is None)

    def __str__(self) -> str:
        mutant = self.mutant
        verdict = self.counterexample or "proved"
        head = f"{mutant.form}: {', '.join(mutant.changes)}{', mended' * mutant.mended}"
        return f"{head}\n{format_plan(mutant.plan)}{verdict}\nrunning it gave {self.outcome}"


def trials(form: str, count: int, seed: int = 0, orders: int = 3) -> Iterator[Trial]:
    """A mutant that is proved is run in so many hostile orders, and its worst outcome counts."""
    bench = Bench(form)
    for number, mutant in enumerate(mutants(form, count, seed)):
        if counterexample := refutation(mutant.plan):
            outcome = bench.replay(mutant.plan, counterexample)
        else:
            runs = (bench.hostile(mutant.plan, number * orders + n) for n in range(orders))
            outcome = next((run for run in runs if run is not Outcome.EXACT), Outcome.EXACT)
        yield Trial(mutant, counterexample, outcome)
