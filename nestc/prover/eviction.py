"""Eviction, for plans with staleness: a stale read must not lose a row that is still alive.

A copy of a row judges its eviction at the first of the last `Plan.renewals_seen` batches that uses
it, or else at its own. If the row lacks no update from before those batches, that is its next use,
which is where a plain loop judges it. No later use can find it evicted, since `evict_after` exceeds
the staleness. So it is enough to prove freshness again with that tighter bound.
"""

from dataclasses import replace

from nestc.prover.counterexample import Counterexample, Refuted
from nestc.prover.freshness import find_invariant
from nestc.prover.induction import is_inductive
from nestc_runtime.plan import Plan


def missed_renewal(plan: Plan) -> Counterexample | None:
    """A read that lacks an update, from a batch whose keys the plan's copies do not know."""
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
