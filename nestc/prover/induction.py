"""Checks with sympy that the claims which the search found are an inductive invariant.

The loop body is written as clauses over two kinds of Boolean: "this batch uses the key" and "this
place is fresh after so many operations". Each goal must follow from those and the invariant.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sympy import And, Not, Or, Symbol, satisfiable
from sympy.logic.boolalg import Boolean

from nestc.prover.claims import (
    TABLE,
    Claim,
    Place,
    keys_of,
    requirements,
    row_changes,
    source_and_target,
)
from nestc_runtime.plan import Keys, Kind, Operation, Plan


class _Fresh(NamedTuple):
    done: int
    place: Place
    lag: int


_Reason = tuple[Keys, _Fresh | None]
"""A place is fresh for these keys if that other one was; with none, it simply is."""


def is_inductive(plan: Plan, invariant: Sequence[Claim]) -> bool:
    """Whether it holds at first, and then implies every requirement and itself a step later."""
    goals = {(row_changes(plan, at) if at else (), claim) for at, claim in requirements(plan)}
    iteration = row_changes(plan)
    goals |= {(iteration, claim.shifted(1)) for claim in invariant}
    return all(map(_holds_at_first, invariant)) and all(
        _follows(claim, operations, invariant) for operations, claim in goals
    )


def _holds_at_first(claim: Claim) -> bool:
    """Long before the first batch, no batch uses the key and only the table holds its row."""
    return claim.place is TABLE or bool(claim.keys.used)


def _follows(goal: Claim, operations: Sequence[Operation], invariant: Sequence[Claim]) -> bool:
    """Clauses that cannot bear on the goal are left out, which can only make it harder to prove."""
    target = _last_change(operations, goal.place, goal.lag)
    clauses, pending, seen = [Not(_symbol(target))], [target], {target}
    while pending:
        fresh = pending.pop()
        for keys, earlier in _reasons(fresh, operations, invariant):
            if (keys & goal.keys).possible:
                unless = [] if earlier is None else [Not(_symbol(earlier))]
                clauses.append(Or(_symbol(fresh), *unless, *_outside(keys, goal.keys)))
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
    return satisfiable(And(*clauses), algorithm="dpll") is False


def _reasons(
    fresh: _Fresh, operations: Sequence[Operation], invariant: Sequence[Claim]
) -> Iterator[_Reason]:
    done, place, lag = fresh
    if done == 0:
        yield from ((c.keys, None) for c in invariant if (c.place, c.lag) == (place, lag))
        return
    *earlier, operation = operations[:done]
    touched = keys_of(operation)
    if operation.kind is Kind.UPDATE:
        if place == operation.lead:
            yield touched, None
        if lag:
            yield Keys(), _last_change(earlier, place, lag - 1)
            return  # a place falls further behind even where this update changes nothing
    else:
        yield touched, _last_change(earlier, source_and_target(operation)[0], lag)
    unchanged = _last_change(earlier, place, lag)
    yield from ((Keys(unused=frozenset({batch})), unchanged) for batch in touched.used)
    yield from ((Keys(used=frozenset({batch})), unchanged) for batch in touched.unused)


def _last_change(operations: Sequence[Operation], place: Place, lag: int) -> _Fresh:
    changes = (
        done
        for done, operation in enumerate(operations, 1)
        if operation.kind is Kind.UPDATE or source_and_target(operation)[1] == place
    )
    return _Fresh(max(changes, default=0), place, lag)


def _outside(keys: Keys, known: Keys) -> Iterator[Boolean]:
    """The ways in which one of the `known` keys can fail to be one of `keys`."""
    yield from (Not(_used_by(batch)) for batch in keys.used - known.used)
    yield from (_used_by(batch) for batch in keys.unused - known.unused)


def _used_by(batch: int) -> Symbol:
    """The solver splits cases in the order of names, and learns nothing from one for the next.

    A row comes from the latest batch that uses it, so latest first takes a case for each batch,
    where another order can take one for each set of batches.
    """
    return Symbol(f"batch {5000 - batch}")


def _symbol(fresh: _Fresh) -> Symbol:
    return Symbol(f"fresh {tuple(fresh)}")
