"""Makes the `Drawing` of a program, a plan, a measured run or a counterexample."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import networkx as nx

from nestc.cluster import Cluster
from nestc.compiler import scheduled
from nestc.drawing.model import Drawing, Panel
from nestc.prover import Counterexample, Proof, Refuted, prove
from nestc.prover.separability import with_separability
from nestc.scheduler import Settings, dependency_graph, schedule
from nestc.search import settings_for
from nestc.simulator.costs import Costs, work_from
from nestc.simulator.estimate import Estimate, predict
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Simulator, unpipelined
from nestc_dsl.program import Program
from nestc_runtime.errors import NestError
from nestc_runtime.plan import Kind, Operation, Plan, read_plan
from nestc_runtime.plan.timeline.breakdown import breakdown
from nestc_runtime.plan.timeline.model import Span, Timeline, issued_predecessors

STEPS = 2
_MOST_STEPS = 6  # that are shown only so that a whole unpipelined step fits beside them
_MARGIN = 0.005  # of the width, so that the last step is seen to end
_LEAST_MS = 1e-6
_LEAST_LETTERS = 150  # across a failing run, in which an operation lasts as long as its name
_AROUND = 3  # iterations that a failing run has before and after its events

_Job = tuple[Operation, int]

# Made up, so that every stage is wide enough to see and the dense work is the longest.
NOMINAL_COSTS: Costs = {
    Kind.BALANCE: 2,
    Kind.PREFETCH: 12,
    Kind.H2D: 6,
    Kind.ROUTE: 4,
    Kind.RETRIEVE: 12,
    Kind.SYNC: 2,
    Kind.ROWS: 12,
    Kind.DENSE: 40,
    Kind.GRADIENTS: 12,
    Kind.ALLREDUCE: 2,
    Kind.UPDATE: 2,
    Kind.WRITEBACK: 8,
}


def of_program(
    program: Program,
    plan_path: Path | None,
    cluster: Cluster,
    costs: Costs | None,
    steps: int | None,
) -> Drawing:
    simulator = Simulator(cluster)

    def timed(program: Program, plan_path: Path | None = None) -> Estimate:
        if costs is None:
            return simulator.predict(program, plan_path)
        return simulator.from_costs(program, costs, plan_path)

    try:
        search, plan, proof = scheduled(program, plan_path, cluster)
    except Refuted as error:
        if plan_path is None:
            raise
        drawing = refuted(read_plan(plan_path), error.counterexample)
        settings = settings_for(program, cluster)
    else:
        beside, settings = None, search.settings
        with suppress(DoesNotFit):  # one micro-batch holds all the activations at once
            beside = timed(unpipelined(program)) if _is_pipelined(plan) else None
        workers = f"simulated on {cluster.workers:,} worker{'' if cluster.workers == 1 else 's'}"
        source = workers if costs is None else _source(costs)
        drawing = _simulated(timed(program, plan_path), beside, proof, source, steps)
    return replace(drawing, program=program, sharding=settings.sharding)


def of_plan(plan: Plan, costs: Costs | None, steps: int | None) -> Drawing:
    try:
        proof = with_separability(prove(plan), None)
    except Refuted as error:
        return refuted(plan, error.counterexample)
    costs = NOMINAL_COSTS if costs is None else costs
    plain = _unpipelined(plan) if _is_pipelined(plan) else None
    beside = predict(plain, work_from(costs, plain)) if plain else None
    return _simulated(predict(plan, work_from(costs, plan)), beside, proof, _source(costs), steps)


def _simulated(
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
    timeline = _failing_run(plan, counterexample)
    events = (timeline.find(0, event.operation, event.batch) for event in counterexample.events)
    shown = list(filter(None, events)) or timeline.between(0, 0).spans
    start = min((span.start for span in shown), default=0)
    end = max((span.end for span in shown), default=0)
    ms = max(end - start, _LEAST_LETTERS)
    panel = Panel("an order that the streams allow", timeline, (start + end - ms) / 2, 0, None)
    return _with_margin(Drawing(panel, ms, "refuted; widths are not times", counterexample))


def _is_pipelined(plan: Plan) -> bool:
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


def _failing_run(plan: Plan, counterexample: Counterexample) -> Timeline:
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


def _source(costs: Costs) -> str:
    return f"simulated from {'made-up costs' if costs is NOMINAL_COSTS else 'the costs given'}"


def _unpipelined(plan: Plan) -> Plan:
    """The compiler's unpipelined plan for a program with the same needs as this plan's."""
    clips, merges = (bool(plan.of_kind(kind)) for kind in (Kind.NORM, Kind.MERGE))
    settings = Settings(plan.name, lookahead=0, clips=clips, tables=plan.tables, replicates=merges)
    return schedule(dependency_graph(settings), settings)
