"""A plan as `.plan` text."""

import hashlib
import re
from collections.abc import Iterator

from nestc_runtime.plan.kinds import Buffer, Kind
from nestc_runtime.plan.model import Operation, Plan, Wait, batch_name

FORMAT = max(kind.record.format for kind in Kind)


def format_plan(plan: Plan) -> str:
    settings = [
        f"plan {plan.name}",
        f"format {max((o.kind.record.format for o in plan.operations), default=1)}",
        f"micro_batches {plan.micro_batches}",
        f"cluster {'keys' if plan.cluster else 'none'}",
        f"staleness {plan.staleness}",
    ]
    if plan.tables.resident:
        settings.append(f"tables {plan.tables}")
    rings = [f"slots {buffer} {plan.slots[buffer]}" for buffer in Buffer if buffer in plan.slots]
    body = ["# Iteration t issues these lines in order.", *_loop_body(plan)]
    return "\n\n".join("\n".join(lines) for lines in (settings, rings, body) if lines) + "\n"


def format_wait(wait: Wait) -> str:
    return f"wait {wait.waiter} for {wait.target.at(wait.target.lead - wait.distance)}"


def lines_of(text: str) -> list[str]:
    """As an editor counts them. `splitlines` would also end a comment at a form feed."""
    return re.split(r"\r\n?|\n", text)


def plan_digest(text: str) -> str:
    """Identifies a plan's text, whatever its comments and spacing."""
    lines = (" ".join(line.partition("#")[0].split()) for line in lines_of(text))
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()


def _loop_body(plan: Plan) -> Iterator[str]:
    for operation in plan.operations:
        yield from map(format_wait, plan.waits_of(operation))
        yield f"  {operation} on {operation.stream}{_condition(operation)}"


def _condition(operation: Operation) -> str:
    keys = operation.condition.shifted(operation.lead)
    return "".join(
        f" {word} in {', '.join(map(batch_name, sorted(batches, reverse=True)))}"
        for word, batches in (("if", keys.used), ("unless", keys.unused))
        if batches
    )
