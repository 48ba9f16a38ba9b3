"""The language of the freshness proof, which follows one arbitrary key.

Batches are counted from the current iteration. While the pipeline fills or drains, a batch that
does not exist is one that does not use the key, so those cases need no proof of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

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


def last_update_needed(rows: Operation, issued: int, plan: Plan) -> int:
    """A read need not wait for the update of a batch that has none of its keys."""
    needed = rows.lead - 1 - plan.staleness
    while needed > issued and needed in keys_of(rows).unused:
        needed -= 1
    return needed


def requirements(plan: Plan) -> Iterator[tuple[Operation | None, Claim]]:
    """What must hold just before an operation or, with none, as an iteration begins.

    A negative lag asks for an update that has not been issued yet.
    """
    (update,) = plan.of_kind(Kind.UPDATE)
    issue = IssueOrder(plan)
    for rows in plan.of_kind(Kind.EARLY, Kind.ROWS):
        keys, issued = keys_of(rows), issue.latest_batch(update, rows)
        yield rows, Claim(keys, rows.lead, issued - last_update_needed(rows, issued, plan))
    yield update, Claim(keys_of(update), update.lead)  # whatever the staleness, no update is lost
    leads = [operation.lead for operation in row_operations(plan)]
    drained = Keys(unused=frozenset(range(min(leads), max(leads) + 1)))
    yield None, Claim(drained, TABLE)
