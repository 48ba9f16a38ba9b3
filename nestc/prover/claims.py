"""The language of the freshness proof, which follows one arbitrary key.

Batches are counted from the current iteration. While the pipeline fills or drains, a batch that
does not exist is one that does not use the key, so those cases need no proof of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from nestc.prover.order import IssueOrder
from nestc_runtime.plan import Keys, Kind, Operation, Plan, batch_name

Place = int | None
"""The cache of a batch, or the table."""
TABLE = None


def place_name(place: Place) -> str:
    return "the table" if place is TABLE else f"cache[{batch_name(place)}]"


@dataclass(frozen=True)
class Claim:
    """For any of `keys`, `place` holds the row with every update but the last `lag` steps'."""

    keys: Keys
    place: Place
    lag: int = 0

    def shifted(self, by: int) -> "Claim":
        place = TABLE if self.place is TABLE else self.place + by
        return Claim(self.keys.shifted(by), place, self.lag)

    def __str__(self) -> str:
        literals = [
            ("in " if batch in self.keys.used else "not in ") + batch_name(batch)
            for batch in sorted(self.keys.batches)
        ]
        state = f"at most {self.lag} behind" if self.lag else "newest"
        return f"{', '.join(literals) or 'always'}: {place_name(self.place)} is {state}"


def keys_of(operation: Operation) -> Keys:
    return operation.keys.shifted(operation.lead)


def source_and_target(copy: Operation) -> tuple[Place, Place]:
    if copy.kind is Kind.SYNC:
        return copy.lead + copy.source, copy.lead
    return (TABLE, copy.lead) if copy.kind is Kind.RETRIEVE else (copy.lead, TABLE)


def row_operations(plan: Plan) -> tuple[Operation, ...]:
    return plan.of_kind(
        Kind.RETRIEVE, Kind.SYNC, Kind.EARLY, Kind.ROWS, Kind.UPDATE, Kind.WRITEBACK
    )


def row_changes(plan: Plan, before: Operation | None = None) -> tuple[Operation, ...]:
    """An iteration's operations that change what a place holds: all, or those before another."""
    issued = takewhile(lambda operation: operation is not before, plan.operations)
    return tuple(o for o in issued if o.kind.copies_rows or o.kind is Kind.UPDATE)


class Need(NamedTuple):
    """The last batch whose `update` a read must hold, and how many have been issued beyond it."""

    lag: int
    batch: int
    update: Operation


def tightest_need(rows: Operation, plan: Plan) -> Need:
    """A read need not wait for an update that changes none of its keys."""
    issue, needs = IssueOrder(plan), []
    for update in plan.of_kind(Kind.UPDATE):
        issued, needed = issue.latest_batch(update, rows), rows.lead - 1 - plan.staleness
        while needed > issued and not (keys_of(rows) & update.keys.shifted(needed)).possible:
            needed -= 1
        needs.append(Need(issued - needed, needed, update))
    return min(needs, key=lambda need: need.lag)


def outside(keys: Keys, removed: Keys) -> Iterator[Keys]:
    """Disjoint cases that cover the `keys` that are not among `removed`."""
    if not (keys & removed).possible:
        yield keys
        return
    for batch in sorted(removed.batches - keys.batches, reverse=True):
        present, absent = Keys(used=frozenset({batch})), Keys(unused=frozenset({batch}))
        agrees, differs = (present, absent) if batch in removed.used else (absent, present)
        yield keys & differs
        keys &= agrees


def requirements(plan: Plan) -> Iterator[tuple[Operation | None, Claim]]:
    """What must hold just before an operation or, with none, as an iteration begins.

    A negative lag asks for an update that has not been issued yet.
    """
    for rows in plan.of_kind(Kind.EARLY, Kind.ROWS):
        yield rows, Claim(keys_of(rows), rows.lead, tightest_need(rows, plan).lag)
    for update in plan.of_kind(Kind.UPDATE):  # whatever the staleness, none is lost
        yield update, Claim(keys_of(update), update.lead)
    leads = [operation.lead for operation in row_operations(plan)]
    drained = Keys(unused=frozenset(range(min(leads), max(leads) + 1)))
    yield None, Claim(drained, TABLE)
