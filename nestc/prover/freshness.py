"""Freshness, for all keys: a search backwards from each read to the update that it must hold.

A claim about one moment becomes claims about the moment before, split on which batches use the
key. The search ends with a claim that an update falsifies, which is a shortest counterexample, or
with a finite set of claims that imply one another for ever, which is the invariant.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nestc.prover.claims import (
    TABLE,
    Claim,
    keys_of,
    outside,
    place_name,
    requirements,
    row_changes,
    row_operations,
    source_and_target,
    tightest_need,
)
from nestc.prover.counterexample import Counterexample, Event, Obligation, Refuted
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Keys, Kind, Operation, Plan

MAX_CLAIMS = 50_000  # the scheduler's largest plan takes a fifth of this


@dataclass(frozen=True)
class _Goal:
    """A claim that must hold after `done` of an iteration's changes to rows, and why."""

    done: int
    claim: Claim
    reader: Operation | None
    iteration: int  # so numbered that the reader works on batch 0
    forgotten: Keys = Keys()  # what it says of batches that no earlier operation looks at
    copies: tuple[tuple[Operation, int], ...] = ()  # from here to the reader, with their batches


def find_invariant(plan: Plan) -> tuple[Claim, ...]:
    """The claims that hold as each iteration begins."""
    operations = row_changes(plan)
    horizon = max(max(keys_of(operation).batches) for operation in row_operations(plan))
    queue = deque(_first_goals(plan))
    if not plan.tables.cached:
        return ()  # a resident row has one place, so it is fresh if its reads follow its updates
    seen: dict[tuple[int, Claim], None] = {}
    while queue:
        goal = queue.popleft()
        if (goal.done, goal.claim) in seen:
            continue
        seen[goal.done, goal.claim] = None
        if len(seen) > MAX_CLAIMS:
            raise PlanError(f"the plan's key conditions split into over {MAX_CLAIMS:,} cases")
        if goal.done == 0:
            queue.append(_at_end_of_previous_iteration(goal, len(operations), horizon))
        else:
            queue.extend(_before(operations[goal.done - 1], replace(goal, done=goal.done - 1)))
    return tuple(claim for done, claim in seen if done == 0)


def _first_goals(plan: Plan) -> Iterator[_Goal]:
    for reader, claim in requirements(plan):
        done, lead = (0, 0) if reader is None else (len(row_changes(plan, reader)), reader.lead)
        goal = _Goal(done, claim, reader, -lead)
        if claim.lag < 0:
            raise Refuted(_read_before_update(goal, plan))
        yield goal


def _at_end_of_previous_iteration(goal: _Goal, length: int, horizon: int) -> _Goal:
    claim, iteration = goal.claim.shifted(1), goal.iteration - 1
    if claim.place is not TABLE and claim.place > horizon:
        raise Refuted(_never_copied(goal))
    beyond = frozenset({horizon + 1})
    kept = Keys(claim.keys.used - beyond, claim.keys.unused - beyond)
    forgotten = goal.forgotten & claim.keys.shifted(iteration)
    return _Goal(length, replace(claim, keys=kept), goal.reader, iteration, forgotten, goal.copies)


def _before(operation: Operation, goal: _Goal) -> Iterator[_Goal]:
    """What must hold before the operation, for the goal's claim to hold after it."""
    claim = goal.claim
    if operation.kind is Kind.UPDATE:
        yield from _before_update(operation, goal)
    elif operation.kind.copies_rows and source_and_target(operation)[1] == claim.place:
        if (copied := claim.keys & keys_of(operation)).possible:
            yield replace(
                goal,
                claim=Claim(copied, source_and_target(operation)[0], claim.lag),
                copies=((operation, goal.iteration + operation.lead), *goal.copies),
            )
        for passed_over in outside(claim.keys, keys_of(operation)):
            yield replace(goal, claim=replace(claim, keys=passed_over))
    else:
        yield goal


def _before_update(update: Operation, goal: _Goal) -> Iterator[_Goal]:
    claim = goal.claim
    if claim.place == update.lead:  # the rows that it changes are newest, given its requirement
        cases = list(outside(claim.keys, keys_of(update)))
    elif claim.lag or not (claim.keys & keys_of(update)).possible:
        cases = [claim.keys]
    else:
        raise Refuted(_missed_update(goal, update, goal.iteration + update.lead))
    for keys in cases:
        yield replace(goal, claim=Claim(keys, claim.place, max(claim.lag - 1, 0)))


def _missed_update(goal: _Goal, update: Operation, batch: int) -> Counterexample:
    changes = Event(update, batch, f"changes the row in {place_name(batch)}")
    if goal.reader is None:
        summary, mend = "an update never reaches the table", f"write back the rows of {changes}"
    else:
        lost = goal.reader.kind is Kind.UPDATE
        summary = "an update can be lost" if lost else "batch t can read a stale row"
        mend = (
            f"bring the row from {place_name(batch)} after {changes}: with sync.{-batch}[t], "
            "or with a write-back that is issued before retrieve[t]"
        )
    events = (changes, *_journey(goal, "the old value"))
    keys = _pattern(goal) & update.keys.shifted(batch)
    return Counterexample(Obligation.FRESHNESS, summary, events, mend, keys)


def _read_before_update(goal: _Goal, plan: Plan) -> Counterexample:
    reader = goal.reader
    assert reader is not None
    need = tightest_need(reader, plan)
    update, batch = need.update, need.batch - reader.lead
    (read,) = _journey(goal, "the old value")
    late = Event(update, batch, "changes the row only afterwards")
    return Counterexample(
        Obligation.FRESHNESS,
        "batch t can read a stale row",
        (read, late),
        f"issue {read} after {late}, or ask for a larger `staleness`",
        reader.keys & update.keys.shifted(batch),
    )


def _never_copied(goal: _Goal) -> Counterexample:
    place = place_name(goal.claim.shifted(goal.iteration).place)
    return Counterexample(
        Obligation.FRESHNESS,
        f"a row can be read from {place} that nothing has put there",
        _journey(goal, "whatever the slot held"),
        "supply such keys first, with a retrieve or a sync",
        _pattern(goal),
    )


def _pattern(goal: _Goal) -> Keys:
    return goal.forgotten & goal.claim.keys.shifted(goal.iteration)


def _journey(goal: _Goal, value: str) -> tuple[Event, ...]:
    events = []
    for copy, batch in goal.copies:
        source, target = map(place_name, source_and_target(replace(copy, lead=batch)))
        events.append(Event(copy, batch, f"copies {value} from {source} to {target}"))
    if goal.reader is not None:
        does = f"updates {value}" if goal.reader.kind is Kind.UPDATE else f"gives the model {value}"
        events.append(Event(goal.reader, 0, does))
    return tuple(events)
