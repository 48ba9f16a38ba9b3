"""Chooses what to show of a simulated run, a measured one, or a plan that is refuted."""

from dataclasses import replace
from itertools import pairwise

import networkx as nx

from nestc.drawing.model import Drawing, Panel
from nestc.prover import Counterexample, Proof, prove
from nestc.prover.separability import with_separability
from nestc.simulator.prediction import Estimate
from nestc_dsl.program import Program
from nestc_runtime.errors import NestError
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.plan.timeline import Span, Timeline, breakdown, issued_predecessors

STEPS = 2
_MOST_STEPS = 6  # that are shown only so that a whole unpipelined step fits beside them
_MARGIN = 0.005  # of the width, so that the last step is seen to end
_LEAST_MS = 1e-6
_LEAST_LETTERS = 150  # across a failing run, in which an operation lasts as long as its name
_AROUND = 3  # iterations that a failing run has before and after its events

_Job = tuple[Operation, int]


def simulated(
    prediction: Estimate,
    unpipelined: Estimate | None,
    proof: Proof,
    source: str,
    steps: int | None = None,
) -> Drawing:
    slowest = min(unpipelined.step_ms if unpipelined else 0, _MOST_STEPS * prediction.step_ms)
    shown = min(steps or STEPS, len(prediction.steady)) * prediction.step_ms
    ms = shown if steps else max(shown, slowest)
    plan = prediction.timeline.plan
    beside = _steady("unpipelined", unpipelined) if unpipelined else None
    return _with_margin(Drawing(_steady(_title(plan), prediction), ms, source, proof, beside))


def from_trace(
    timeline: Timeline, program: Program | None, steps: int | None = None, first: int | None = None
) -> Drawing:
    """Draws some steps of a trace: by default the middle ones, where the pipeline is full."""
    held, steps = timeline.batches or [0], steps or STEPS
    if first is None:
        first = held[max(0, len(held) - steps + 1) // 2]
    elif first not in held:
        raise NestError(f"the trace holds steps {held[0]} to {held[-1]}, and not step {first}")
    start, end = _start_of(timeline, first), _start_of(timeline, first + steps)
    panel = Panel(_title(timeline.plan), timeline, start, first, breakdown(timeline))
    ranks = f"{len(timeline.ranks):,} rank{'' if len(timeline.ranks) == 1 else 's'}"
    source = f"measured on {ranks}" if timeline.measured else "simulated"
    proof = with_separability(prove(timeline.plan), program)
    return _with_margin(Drawing(panel, end - start, source, proof, program=program))


def refuted(plan: Plan, counterexample: Counterexample) -> Drawing:
    timeline = failing_run(plan, counterexample)
    events = (timeline.find(0, event.operation, event.batch) for event in counterexample.events)
    shown = list(filter(None, events)) or timeline.between(0, 0).spans
    start = min((span.start for span in shown), default=0)
    end = max((span.end for span in shown), default=0)
    ms = max(end - start, _LEAST_LETTERS)
    panel = Panel("an order that the streams allow", timeline, (start + end - ms) / 2, 0, None)
    return _with_margin(Drawing(panel, ms, "refuted; widths are not times", counterexample))


def is_pipelined(plan: Plan) -> bool:
    return _looks_ahead(plan) or plan.micro_batches > 1


def _looks_ahead(plan: Plan) -> bool:
    return len({operation.lead for operation in plan.operations}) > 1


def _title(plan: Plan) -> str:
    if plan.micro_batches > 1:
        return "nested" if _looks_ahead(plan) else "micro-batched"
    return "pipelined" if _looks_ahead(plan) else "unpipelined"


def _steady(title: str, prediction: Estimate) -> Panel:
    timeline, first = prediction.timeline, prediction.steady.start
    return Panel(title, timeline, _start_of(timeline, first), first, prediction.breakdown)


def _start_of(timeline: Timeline, step: int) -> float:
    """The time at which the step before's frozen window closes, clamped to the run."""
    if ends := [w[1] for rank in timeline.ranks if (w := timeline.frozen_window(rank, step - 1))]:
        return min(ends)
    beginning = min((span.start for span in timeline.spans), default=0)
    return max((span.end for span in timeline.spans if span.batch < step), default=beginning)


def _with_margin(drawing: Drawing) -> Drawing:
    return replace(drawing, ms=max((1 + _MARGIN) * drawing.ms, _LEAST_MS))


def failing_run(plan: Plan, counterexample: Counterexample) -> Timeline:
    """A run in which the counterexample's events happen in their order.

    Simulating the plan would not show it, since a race is lost only when an operation is late.
    """
    events = [(event.operation, event.batch) for event in counterexample.events]
    iterations = [batch - operation.lead for operation, batch in events] or [0]
    order = _unrolled(plan, range(min(iterations) - _AROUND, max(iterations) + _AROUND + 1))
    for earlier, later in pairwise(events):
        if not nx.has_path(order, later, earlier):
            order.add_edge(earlier, later)
    spans: dict[_Job, Span] = {}
    for operation, batch in nx.topological_sort(order):
        start = max((spans[job].end for job in order.predecessors((operation, batch))), default=0)
        length = len(operation.name) + (8 if (operation, batch) in events else 2)
        spans[operation, batch] = Span(0, operation, batch, start, start + length)
    return Timeline(plan, tuple(spans.values()))


def _unrolled(plan: Plan, iterations: range) -> "nx.DiGraph[_Job]":
    order: nx.DiGraph[_Job] = nx.DiGraph()
    order.add_nodes_from((o, i + o.lead) for i in iterations for o in plan.operations)
    before = issued_predecessors(plan)
    for job in list(order):
        operation, batch = job
        for other, distance in before[operation]:
            earlier = other, batch - operation.lead - distance + other.lead
            if earlier in order:
                order.add_edge(earlier, job)
    return order
