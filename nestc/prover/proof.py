"""Runs the obligations in turn, and states what they establish."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nestc.prover.counterexample import Counterexample, Obligation, Refuted
from nestc.prover.dataflow import early_reads, miscounted_work, misplaced_updates
from nestc.prover.freshness import find_invariant
from nestc.prover.induction import is_inductive
from nestc.prover.races import early_waits, races
from nestc_runtime.plan import Plan

_ASSUMPTIONS: tuple[str, ...] = (
    "a stream runs its work in order, and a wait holds it until the work named is done",
    "each operation computes what its name says; it can reach only the buffers that it declares",
    "all ranks run this plan, and the network delivers what they send",
    "sums taken in another order differ only by float rounding",
)


@dataclass(frozen=True)
class Proof:
    name: str
    claim: str
    obligations: Mapping[Obligation, str]
    invariant: tuple[str, ...]
    assumptions: tuple[str, ...]
    given_up: tuple[str, ...] = ()  # what the program's `exact = false` takes out of the claim

    def to_json(self) -> dict[str, object]:
        return {
            "proved": True,
            "plan": self.name,
            "claim": self.claim,
            "obligations": dict(self.obligations),
            "invariant": list(self.invariant),
            "assumptions": list(self.assumptions),
        } | ({"given_up": list(self.given_up)} if self.given_up else {})

    def __str__(self) -> str:
        lines = [_wrapped(f"proved `{self.name}`: ", self.claim, indent=2)]
        lines += [_wrapped(f"  {name:<15}", text) for name, text in self.obligations.items()]
        lines += ["invariant, for any key, as iteration t begins:"]
        lines += [f"  {claim}" for claim in self.invariant]
        lines += ["assuming that:", *(_wrapped("  - ", text) for text in self.assumptions)]
        lines += [_wrapped("given up: ", text, indent=2) for text in self.given_up]
        return "\n".join(lines)


def prove(plan: Plan, evicts: bool = False) -> Proof:
    """Raises `Refuted` at the first obligation that fails. Each relies on those before it.

    A plan that is wrong only for a table with `evict_after` is refuted if the program `evicts`.
    Otherwise its proof assumes that there is no such table.
    """
    for check in (miscounted_work, early_waits, early_reads, misplaced_updates):
        for counterexample in check(plan):
            raise Refuted(counterexample)
    # Both faults are real, but no wait mends a plan that is wrong even when run line by line.
    invariant = find_invariant(plan)
    for counterexample in races(plan):
        raise Refuted(counterexample)
    if plan.tables.cached and not is_inductive(plan, invariant):
        raise AssertionError("the prover is at fault: sympy rejects the invariant that it found")
    assumptions = _ASSUMPTIONS
    if missed := missed_renewal(plan):
        if evicts:
            raise Refuted(missed)
        assumptions = (*assumptions, "no table has `evict_after`")
    clauses = sorted(map(str, invariant), key=lambda text: (len(text), text))
    if plan.tables.resident:
        clauses.append("always: a resident table, being updated in place, is newest")
    return Proof(plan.name, _claim(plan), _obligations(plan), tuple(clauses), assumptions)


def _claim(plan: Plan) -> str:
    held = "exactly the updates of the batches before t"
    if plan.staleness:
        held = f"every update up to batch t-{plan.staleness + 1}, and no update is lost"
        held += "; a row is evicted only where a plain loop evicts it"
    return (
        "for every run length, every sequence of keys and every order that the streams allow, "
        f"each row that batch t reads holds {held}"
    )


def _obligations(plan: Plan) -> dict[Obligation, str]:
    rows = f"at most {plan.staleness} steps behind" if plan.staleness else "the newest"
    return {
        Obligation.ORDER: "each batch gets each operation once, after those that fill its inputs",
        Obligation.RACES: "accesses that conflict are ordered, and no slot is reused while in use",
        Obligation.FRESHNESS: f"the model reads rows that are {rows}; updates start from the "
        "newest; once the pipeline has drained, the table holds it",
        Obligation.FROZEN_WINDOW: "weights change once a step, after every micro-batch has read "
        "them and every gradient has arrived exactly once",
        Obligation.DEADLOCK: "each wait follows its record; collectives have one order",
        Obligation.YIELD: "at a yield, no later batch has changed a weight",
    }


def _wrapped(head: str, text: str, indent: int | None = None) -> str:
    margin = " " * (len(head) if indent is None else indent)
    return textwrap.fill(text, 100, initial_indent=head, subsequent_indent=margin)


def missed_renewal(plan: Plan) -> Counterexample | None:
    """A stale read that lacks an update, and so may take a row that is still alive for evicted.

    A copy of a row judges its eviction at the first of the last `Plan.renewals_seen` batches that
    uses it, or else at its own. If the row lacks no update from before those batches, that is its
    next use, which is where a plain loop judges it. No later use can find it evicted, since
    `evict_after` exceeds the staleness. So it is enough to prove freshness again with that tighter
    bound.
    """
    if plan.renewals_seen == plan.staleness or not plan.tables.cached:
        return None
    tighter, unseen = replace(plan, staleness=plan.renewals_seen), plan.renewals_seen + 1
    try:
        invariant = find_invariant(tighter)
    except Refuted as refuted:
        return replace(
            refuted.counterexample,
            summary="batch t can take a row for evicted that an earlier batch has renewed",
            help=f"let a copy of rows select keys by batch t-{unseen}, as sync.{unseen}[t] does; "
            "or do without `evict_after`",
        )
    if not is_inductive(tighter, invariant):
        raise AssertionError("the prover is at fault: sympy rejects the invariant that it found")
    return None
