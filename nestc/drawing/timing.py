"""Times a schedule for drawing, and the unpipelined one beside it, on whatever is known."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nestc.cluster import Cluster
from nestc.compiler import proved_plan
from nestc.drawing.model import Drawing
from nestc.drawing.subjects import is_pipelined, refuted, simulated
from nestc.prover import Refuted, prove
from nestc.prover.separability import with_separability
from nestc.scheduler import Settings, dependency_graph, schedule, settings_for
from nestc.simulator.costs import Costs, work_from
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Estimate, Simulator, predict, unpipelined
from nestc_dsl.program import Program
from nestc_runtime.plan import Kind, Plan, read_plan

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
    settings, simulator = settings_for(program, cluster), Simulator(cluster)

    def timed(program: Program, plan_path: Path | None = None) -> Estimate:
        if costs is None:
            return simulator.predict(program, plan_path)
        return simulator.from_costs(program, costs, plan_path)

    try:
        plan, proof = proved_plan(program, settings, plan_path)
    except Refuted as error:
        if plan_path is None:
            raise
        drawing = refuted(read_plan(plan_path), error.counterexample)
    else:
        beside = None
        with suppress(DoesNotFit):  # one micro-batch holds all the activations at once
            beside = timed(unpipelined(program)) if is_pipelined(plan) else None
        workers = f"simulated on {cluster.workers:,} worker{'' if cluster.workers == 1 else 's'}"
        source = workers if costs is None else _source(costs)
        drawing = simulated(timed(program, plan_path), beside, proof, source, steps)
    return replace(drawing, program=program, sharding=settings.sharding)


def of_plan(plan: Plan, costs: Costs | None, steps: int | None) -> Drawing:
    try:
        proof = with_separability(prove(plan), None)
    except Refuted as error:
        return refuted(plan, error.counterexample)
    costs = NOMINAL_COSTS if costs is None else costs
    plain = _unpipelined(plan) if is_pipelined(plan) else None
    beside = predict(plain, work_from(costs, plain)) if plain else None
    return simulated(predict(plan, work_from(costs, plan)), beside, proof, _source(costs), steps)


def _source(costs: Costs) -> str:
    return f"simulated from {'made-up costs' if costs is NOMINAL_COSTS else 'the costs given'}"


def _unpipelined(plan: Plan) -> Plan:
    """The compiler's unpipelined plan for a program with the same needs as this plan's."""
    clips, merges = (bool(plan.of_kind(kind)) for kind in (Kind.NORM, Kind.MERGE))
    settings = Settings(plan.name, lookahead=0, clips=clips, tables=plan.tables, replicates=merges)
    return schedule(dependency_graph(settings), settings)
