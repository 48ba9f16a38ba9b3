"""How the drawings say things."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nestc.prover import Counterexample
from nestc_runtime.plan import Buffer, Mode, Operation, Plan, accesses
from nestc_runtime.plan.timeline import Breakdown, Share


def milliseconds(ms: float) -> str:
    """To at least three digits."""
    if 0 < ms < 0.1:
        return f"{1000 * ms:.3g} µs"
    return f"{ms:,.{0 if ms >= 100 else 1 if ms >= 10 else 2 if ms >= 1 or not ms else 3}f} ms"


def share_name(share: Share) -> str:
    return share.replace("_", " ")


def fractions(breakdown: Breakdown) -> dict[Share, float]:
    """The parts of a step that it has."""
    return {share: ms / breakdown.step_ms for share, ms in breakdown.shares.items() if ms > 1e-9}


def effects(operations: Iterable[Operation], plan: Plan) -> Iterator[str]:
    """From the prover's own table, so a new kind of operation needs nothing here."""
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
