"""What must hold of the issue order alone: all the work is there, once, and in its turn."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import combinations, product

from nestc.prover.conflicts import uses_by_buffer
from nestc.prover.counterexample import Counterexample, Event, Obligation
from nestc.prover.order import IssueOrder
from nestc_runtime.plan import Buffer, Keys, Kind, Operation, Plan, batch_name

_GRADIENT_BUFFERS = (Buffer.GRADS, Buffer.INBOX, Buffer.MERGED, Buffer.PARTIALS, Buffer.TOTALS)


def miscounted_work(plan: Plan) -> Iterator[Counterexample]:
    """Each batch gets each operation once. Copies of rows are left to the freshness proof."""
    issue = IssueOrder(plan)
    for kind in (kind for kind in Kind if not kind.copies_rows):
        in_turn = sorted(plan.of_kind(kind), key=lambda operation: issue.time(operation, 0))
        if kind is Kind.UPDATE and any(update.condition.batches for update in in_turn):
            yield from _misshared_keys(in_turn)
            continue
        obligation = Obligation.FROZEN_WINDOW if kind.record.in_window else Obligation.ORDER
        for number in range(plan.micro_batches) if kind.per_micro_batch else (None,):
            wanted = Operation(kind, number)
            found = [operation for operation in in_turn if operation.number == number]
            if len(found) > 1:
                events = (Event(found[0], 0, "runs"), Event(found[1], 0, "does the same again"))
                yield Counterexample(obligation, f"{wanted} runs twice", events, "remove one")
            elif not found and not kind.record.optional:
                mend = f"add the line `{wanted} on STREAM`"
                yield Counterexample(obligation, f"{wanted} never runs", (), mend)


def _misshared_keys(updates: Sequence[Operation]) -> Iterator[Counterexample]:
    """Several updates may share out a batch's keys, if each key falls to exactly one."""
    refusal = partial(Counterexample, Obligation.FROZEN_WINDOW)
    for first, second in combinations(updates, 2):
        if (both := first.keys & second.keys).possible:
            events = (Event(first, 0, "changes the row"), Event(second, 0, "changes it again"))
            mend = "give the two conditions that no key can both meet"
            yield refusal("a row can be updated twice", events, mend, both)
    # Disjoint conditions cover known shares of the cases, so a gap is found by halving.
    left, covered = Keys(frozenset({0})), partial(_share_covered, updates)
    if covered(left) < 1:
        for batch in sorted(frozenset().union(*(update.condition.batches for update in updates))):
            halves = Keys(used=frozenset({batch})), Keys(unused=frozenset({batch}))
            left = min((left & half for half in halves), key=covered)
        mend = "add an update for such keys, or widen a condition"
        yield refusal("a row can go without its update", (), mend, left)


def _share_covered(updates: Sequence[Operation], keys: Keys) -> Fraction:
    met = (update.keys for update in updates if (update.keys & keys).possible)
    return sum((Fraction(1, 2 ** len(own.batches - keys.batches)) for own in met), Fraction())


def early_reads(plan: Plan) -> Iterator[Counterexample]:
    """A batch's buffer is read only after all that fills it, so no gradient is left behind."""
    rings = {b: uses for b, uses in uses_by_buffer(plan).items() if b.is_ring}
    rings.pop(Buffer.CACHE, None)  # filled key by key, which the freshness proof follows
    # An update inside the window is best told by the gradient that it misses.
    for buffer in sorted(rings, key=lambda buffer: buffer is not Buffer.INBOX):
        writers = [use for use in rings[buffer] if use.access.changes]
        readers = [use for use in rings[buffer] if not use.access.changes]
        for writer, reader in product(writers, readers):
            if writer.time > reader.time and writer.access.overlaps(reader.access):
                yield _early_read(buffer, reader.operation, writer.operation, reader.access.batch)


def _early_read(buffer: Buffer, reader: Operation, writer: Operation, batch: int) -> Counterexample:
    place = f"{buffer}[{batch_name(batch)}]"
    in_window = buffer in _GRADIENT_BUFFERS
    harm = "runs before all the gradients are in" if in_window else f"reads {place} too early"
    return Counterexample(
        Obligation.FROZEN_WINDOW if in_window else Obligation.ORDER,
        f"{reader.at(0)} {harm}",
        (Event(reader, 0, f"reads {place}"), Event(writer, batch, "fills it afterwards")),
        f"issue {reader.at(0)} after {writer.at(batch)}",
    )


def misplaced_updates(plan: Plan) -> Iterator[Counterexample]:
    """Weights change between two batches' windows, and never for a batch that may be abandoned."""
    rules = (
        (Kind.STEP, -1, Kind.DENSE, Obligation.FROZEN_WINDOW, "reads stale dense weights"),
        (Kind.UPDATE, 0, Kind.WRITEBACK, Obligation.FROZEN_WINDOW, "runs inside the window"),
        (Kind.YIELD, -1, Kind.UPDATE, Obligation.YIELD, "changes rows that the user can see"),
        (Kind.YIELD, -1, Kind.STEP, Obligation.YIELD, "changes weights that the user can see"),
    )
    issue = IssueOrder(plan)
    for first_kind, batch, second_kind, obligation, harm in rules:
        for first, second in product(plan.of_kind(first_kind), plan.of_kind(second_kind)):
            if issue.time(first, batch) > issue.time(second, 0):
                yield Counterexample(
                    obligation,
                    f"{second.at(0)} {harm}",
                    (Event(second, 0, "runs"), Event(first, batch, "comes only afterwards")),
                    f"issue {second.at(0)} after {first.at(batch)}",
                )
