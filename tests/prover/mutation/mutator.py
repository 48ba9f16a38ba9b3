"""Seeded mistakes in a plan. A mutant is whatever the plan language can say, right or wrong."""

import random
import re
from dataclasses import dataclass, replace

from nestc_runtime.plan import HOST, Buffer, Keys, Kind, Plan, PlanSyntaxError, Wait, format_plan
from tests.support.plans import evicts, golden_plan, refutation, reread, without_wait

SECOND_MISTAKE = 0.3
# Mending a mutant as the prover suggests leaves it on the very edge of what the prover accepts.
MENDED = 0.4


@dataclass(frozen=True)
class Mutant:
    form: str
    plan: Plan
    changes: tuple[str, ...]
    mended: bool


def mutants(form, count, seed=0):
    """So many different mutants of a golden plan. A larger count only adds to them."""
    draw, seen = random.Random(f"{form} {seed}"), {format_plan(golden_plan(form))}
    while len(seen) <= count:
        changes = draw.choices(list(CHANGES), k=1 + (draw.random() < SECOND_MISTAKE))
        plan, mended = golden_plan(form), draw.random() < MENDED
        try:
            for change in changes:
                plan = reread(CHANGES[change](plan, draw))
        except (PlanSyntaxError, IndexError):  # not a plan, or it has nothing of that sort
            continue
        plan = _mended(plan, evicts(form)) if mended else plan
        if format_plan(plan) not in seen:
            seen.add(format_plan(plan))
            yield Mutant(form, plan, tuple(changes), mended)


def _mended(plan, evicts):
    while counterexample := refutation(plan, evicts):
        if counterexample.missing_wait:
            plan = replace(plan, waits=(*plan.waits, counterexample.missing_wait))
        elif slots := re.search(r"`slots (\w+) (\d+)`", counterexample.help):
            plan = replace(plan, slots={**plan.slots, Buffer(slots[1]): int(slots[2])})
        elif early := [w for w in plan.waits if f"(line {w.line})" in str(counterexample)]:
            plan = without_wait(plan, early[0])
        else:
            break
    return reread(plan)


def _nudge(draw):
    return draw.choice((-1, 1))


def _swap(plan, old, new):
    """The waits keep their distances in iterations."""

    def renamed(operation):
        return new if operation == old else operation

    waits = (Wait(renamed(w.waiter), renamed(w.target), w.distance) for w in plan.waits)
    return replace(plan, operations=tuple(map(renamed, plan.operations)), waits=tuple(waits))


def _any_operation(plan, draw):
    """Half the time one that handles rows, where the subtle mistakes are."""
    on_rows = [
        operation
        for operation in plan.operations
        if operation.kind.record.selects_by or operation.kind in (Kind.ROWS, Kind.UPDATE)
    ]
    return draw.choice(draw.choice((on_rows, plan.operations)))


def drop_wait(plan, draw):
    return without_wait(plan, draw.choice(plan.waits))


def add_wait(plan, draw):
    return replace(
        plan, waits=(*plan.waits, Wait(*draw.sample(plan.operations, 2), draw.randrange(2)))
    )


def change_wait(plan, draw):
    old = draw.choice(plan.waits)
    neighbours = [o for o in plan.operations if o.stream == old.target.stream]
    farther = replace(old, distance=old.distance + _nudge(draw))
    new = draw.choice((farther, replace(old, target=draw.choice(neighbours))))
    return replace(plan, waits=tuple(new if wait is old else wait for wait in plan.waits))


def change_slots(plan, draw):
    buffer = draw.choice(list(plan.slots))
    return replace(
        plan, slots={**plan.slots, buffer: plan.slots[buffer] + draw.choice((-1, -1, 1))}
    )


def change_stream(plan, draw):
    old = _any_operation(plan, draw)
    return _swap(plan, old, replace(old, stream=draw.choice((*plan.streams, HOST, "extra"))))


def change_condition(plan, draw):
    old = draw.choice([o for o in plan.operations if o.kind.record.selects_by])
    batch, none = frozenset({-draw.randint(1, 3)}), frozenset()
    kept = Keys(old.condition.used - batch, old.condition.unused - batch)
    added = draw.choice((Keys(), Keys(batch, none), Keys(none, batch)))
    return _swap(plan, old, replace(old, condition=kept & added))


def change_distance(plan, draw):
    """How far ahead an operation runs, or how far back a sync looks."""
    old = _any_operation(plan, draw)
    field = draw.choice(("lead", "number")) if old.kind is Kind.SYNC else "lead"
    return _swap(plan, old, replace(old, **{field: getattr(old, field) + _nudge(draw)}))


def move_operation(plan, draw):
    operations, moved = list(plan.operations), _any_operation(plan, draw)
    operations.remove(moved)
    operations.insert(draw.randint(0, len(operations)), moved)
    return replace(plan, operations=tuple(operations))


def drop_operation(plan, draw):
    """What waited for it now waits for what it waited for, so that the loss is all that shows."""
    old = _any_operation(plan, draw)
    bridges = (
        Wait(after.waiter, before.target, after.distance + before.distance)
        for after in plan.waits
        for before in plan.waits_of(old)
        if after.target == old
    )
    waits = (wait for wait in (*plan.waits, *bridges) if old not in (wait.waiter, wait.target))
    return replace(
        plan, operations=tuple(o for o in plan.operations if o != old), waits=tuple(waits)
    )


def double_operation(plan, draw):
    operations, old = list(plan.operations), _any_operation(plan, draw)
    twin = replace(old, primes=1 + max(operation.primes for operation in operations))
    places = (operations.index(old) + 1, draw.randint(0, len(operations)))
    operations.insert(draw.choice(places), twin)
    return replace(plan, operations=tuple(operations))


CHANGES = {
    change.__name__.replace("_", " "): change
    for change in (
        *(drop_wait, add_wait, change_wait, change_slots, change_stream, change_condition),
        *(change_distance, move_operation, drop_operation, double_operation),
    )
}
