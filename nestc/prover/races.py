"""No races: the streams keep every conflicting pair of accesses in issue order.

Once that holds, every run computes what the plan's lines compute when run one by one, and the
other obligations need only consider that one order.
"""

from collections.abc import Iterator
from dataclasses import replace

from nestc.prover.claims import outside
from nestc.prover.conflicts import Conflict, Use, conflicts
from nestc.prover.counterexample import Counterexample, Event, Obligation
from nestc.prover.order import IssueOrder, RunOrder
from nestc.prover.witness import ROW_BUFFERS, follow_row
from nestc_runtime.plan import Buffer, Keys, Kind, Mode, Plan, batch_name, format_wait


def early_waits(plan: Plan) -> Iterator[Counterexample]:
    """With every wait issued after its record, no stream can wait on itself, however indirectly."""
    issue = IssueOrder(plan)
    for wait in plan.waits:
        batch = wait.target.lead - wait.distance
        if issue.time(wait.target, batch) >= issue.time(wait.waiter, wait.waiter.lead):
            target = wait.target.at(batch)
            line = "" if wait.line is None else f" (line {wait.line})"
            yield Counterexample(
                Obligation.DEADLOCK,
                f"{wait.waiter} waits for work that has not been issued",
                (
                    Event(wait.waiter, wait.waiter.lead, f"waits for {target}{line}"),
                    Event(wait.target, batch, "is issued only afterwards"),
                ),
                f"issue {target} before {wait.waiter}, or wait for an earlier batch",
            )


def races(plan: Plan) -> Iterator[Counterexample]:
    """The closest pair comes first, since a wait between those two may order the others too."""
    run = RunOrder(plan)
    unordered = [conflict for conflict in conflicts(plan) if not _is_ordered(conflict, run)]
    unordered.sort(key=lambda conflict: (conflict.gap, not conflict.keys.used))
    for conflict in unordered:
        yield _race(conflict, plan, run) if conflict.gap > 0 else _short_ring(conflict, plan)


def _is_ordered(conflict: Conflict, run: RunOrder) -> bool:
    wait = conflict.wait
    return run.precedes(wait.target, wait.waiter, wait.distance)


def _race(conflict: Conflict, plan: Plan, run: RunOrder) -> Counterexample:
    early, late = _event(conflict.second, 0), _event(conflict.first, -conflict.behind)
    summary, events, keys = follow_row(conflict, plan, run) or (
        _harm(conflict),
        (early, late),
        _keys(conflict, plan),
    )
    remarks = {str(early): f"  <- nothing orders this after {late}", str(late): ", too late"}
    return Counterexample(
        Obligation.DEADLOCK if conflict.buffer is Buffer.NETWORK else Obligation.RACES,
        summary,
        tuple(replace(event, does=event.does + remarks.get(str(event), "")) for event in events),
        f"make {early} wait for {late}: add the line `{format_wait(conflict.wait)}`",
        keys,
        conflict.wait,
    )


def _keys(conflict: Conflict, plan: Plan) -> Keys:
    """Some keys that come to harm. In a reused slot, any that the earlier operation had left."""
    first, batch = conflict.first, -conflict.behind
    keys = first.access.keys.shifted(batch) if conflict.reuses_slot else conflict.keys
    if keys.batches:
        keys &= Keys(used=frozenset({batch}))
    for relief in plan.of_kind(Kind.EARLY, Kind.LATE):  # the keys that these take are safe
        if plan.exchange_of(relief) == (first.operation.kind, first.operation.number):
            own = keys & Keys(used=frozenset({batch}))
            keys = next(outside(own, relief.keys.shifted(batch)), keys)
    return keys


def _harm(conflict: Conflict) -> str:
    buffer = conflict.buffer
    reads = conflict.second.access.mode is Mode.READ
    if buffer is Buffer.NETWORK:
        return "two ranks can issue their collectives in different orders"
    if conflict.reuses_slot:
        return f"a slot of `{buffer}` can be reused too soon"
    if buffer in ROW_BUFFERS:
        return "two operations can use one row at once"
    if buffer is Buffer.WEIGHTS and reads:
        return "batch t can read stale dense weights"
    if buffer in (Buffer.GRADS, Buffer.INBOX, Buffer.PARTIALS) and reads:
        return f"{conflict.second.operation.at(0)} can run before all the gradients are in"
    if reads:
        return f"`{buffer}` can be read before it is ready"
    return f"`{buffer}` can be changed while it is in use"


def _short_ring(conflict: Conflict, plan: Plan) -> Counterexample:
    buffer = conflict.buffer
    missing = -conflict.gap // len(plan.operations) + 1
    return Counterexample(
        Obligation.RACES,
        f"a slot of `{buffer}` is reused too soon",
        (
            _event(conflict.second, 0),
            _event(conflict.first, -conflict.behind, ", which had the same slot"),
        ),
        f"give it more slots: `slots {buffer} {plan.ring_size(buffer) + missing}`",
        _keys(conflict, plan),
    )


def _event(use: Use, batch: int, remark: str = "") -> Event:
    access = use.access
    if access.buffer is Buffer.NETWORK:
        does = "starts a collective"
    elif access.buffer.is_ring:
        does = f"{access.mode} {access.buffer}[{batch_name(batch + access.batch)}]"
    elif access.buffer is Buffer.RESIDENT:
        does = f"{access.mode} a resident table"
    else:
        does = f"{access.mode} the {access.buffer}"
    return Event(use.operation, batch, does + remark)
