"""The labels and sentences that the terminal, SVG and HTML drawings share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nestc.prover import Counterexample
from nestc_runtime.plan import Buffer, Mode, Operation, Plan, accesses
from nestc_runtime.plan.timeline.breakdown import Breakdown, Category


def milliseconds(ms: float) -> str:
    """Formats a duration with at least three significant digits."""
    if 0 < ms < 0.1:
        return f"{1000 * ms:.3g} µs"
    return f"{ms:,.{0 if ms >= 100 else 1 if ms >= 10 else 2 if ms >= 1 or not ms else 3}f} ms"


def share_name(share: Category) -> str:
    return share.replace("_", " ")


def fractions(breakdown: Breakdown) -> dict[Category, float]:
    """Each category's fraction of a step, leaving out the empty ones."""
    return {share: ms / breakdown.step_ms for share, ms in breakdown.shares.items() if ms > 1e-9}


def effects(operations: Iterable[Operation], plan: Plan) -> Iterator[str]:
    """Says which buffers the operations read and write, from the prover's own table."""
    buffers: dict[Mode, dict[Buffer, None]] = defaultdict(dict)
    for operation in operations:
        for access in accesses(operation, plan):
            buffers[access.mode][access.buffer] = None
    for mode in Mode:
        if names := [buffer for buffer in buffers[mode] if buffer is not Buffer.NETWORK]:
            yield f"{mode} {', '.join(names)}"
    if any(Buffer.NETWORK in used for used in buffers.values()):
        yield "is a collective"


def story(counterexample: Counterexample) -> Iterator[tuple[str, str]]:
    """Each event's name, and what it does."""
    for event in counterexample.events:
        line = "" if event.operation.line is None else f" (line {event.operation.line})"
        yield f"{event}{line}", event.does.replace("  <- ", ": ")
