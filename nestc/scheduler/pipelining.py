"""From the dependency graph to a plan: an order, then slots, then the fewest waits."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import networkx as nx

from nestc.prover.conflicts import conflicts
from nestc.prover.order import IssueOrder, RunOrder
from nestc.scheduler.graph import Graph, dependency_graph
from nestc.scheduler.settings import Settings
from nestc.scheduler.stages import unordered_plan
from nestc_runtime.plan import Buffer, Kind, Operation, Plan, Wait, Work


@lru_cache(maxsize=128)
def plan_of(settings: Settings) -> Plan:
    return schedule(dependency_graph(settings), settings)


def schedule(graph: Graph, settings: Settings) -> Plan:
    plan = replace(unordered_plan(settings), operations=_issue_order(graph, settings))
    return with_waits(replace(plan, slots=_slots(graph, plan)))


def with_waits(plan: Plan) -> Plan:
    """Orders every conflict as it is issued, with no wait that the others imply."""
    issue = IssueOrder(plan)
    needed = {conflict.wait for conflict in conflicts(plan)}
    between_streams = (wait for wait in needed if wait.waiter.stream != wait.target.stream)
    waits = sorted(
        between_streams,
        key=lambda wait: (issue.position[wait.waiter], -wait.distance, issue.position[wait.target]),
    )
    run = RunOrder(replace(plan, waits=tuple(waits)))
    incoming = defaultdict(list)
    for edge in run.edges:
        incoming[edge[1]].append(edge)

    def is_implied(wait: Wait) -> bool:
        target, waiter = run.position[wait.target], run.position[wait.waiter]
        others = list(incoming[waiter])
        others.remove((target, waiter, wait.distance))
        return any(run.reaches((target, via, wait.distance - last)) for via, _, last in others)

    return replace(plan, waits=tuple(wait for wait in waits if not is_implied(wait)))


def _issue_order(graph: Graph, settings: Settings) -> tuple[Operation, ...]:
    """As near to the plain loop's as the dependences within one iteration allow."""
    stages = [node for node in graph if isinstance(node, Operation)]
    iteration: nx.DiGraph[Operation] = nx.DiGraph()
    iteration.add_nodes_from(stages)
    for first, second, edge in graph.edges(data=True):
        if isinstance(first, Operation) and isinstance(second, Operation):
            distance = edge["behind"] + first.lead - second.lead
            assert distance >= 0, f"{second} runs further ahead than {first} allows"
            if distance == 0:
                iteration.add_edge(first, second)
    rank: dict[Operation, float] = {stage: place for place, stage in enumerate(stages)}
    # Early rows may have to wait for their retrieve, and hold up no gradient if they go late.
    last_dense = max(rank[stage] for stage in stages if stage.kind is Kind.DENSE)
    rank |= {stage: last_dense - 0.5 for stage in stages if stage.kind in (Kind.TRIAGE, Kind.EARLY)}
    # The user's code may be slow, and nothing is issued while it runs: issue all else first.
    user_code = [stage for stage in stages if stage.kind.record.work is Work.USER]
    rank |= {stage: len(stages) + rank[stage] for stage in user_code}
    # But the last step's yield must come before this one's changes, which must not be put off.
    first_change = next(rank[stage] for stage in stages if stage.kind is Kind.STEP)
    rank |= {stage: first_change - 0.5 for stage in user_code if stage.lead < 0}
    if settings.keys_fill_the_tail:
        lookups = (x for x in stages if x.kind.record.work is Work.LOOKUP and x.lead > 0)
        rank |= dict.fromkeys(lookups, first_change - 0.75)
    return tuple(nx.lexicographical_topological_sort(iteration, key=rank.__getitem__))


def _slots(graph: Graph, plan: Plan) -> dict[Buffer, int]:
    """As many as there are batches between a buffer's first use and its last.

    Late gradients leave while the next batch computes its own, so they hold their slot that long.
    """
    issue = IssueOrder(plan)
    slots = {}
    for buffer in (buffer for buffer in Buffer if buffer.is_ring and buffer in graph):
        edges = [*graph.in_edges(buffer, data="batch"), *graph.out_edges(buffer, data="batch")]
        times = [
            issue.time(stage, -batch + (stage.kind is Kind.LATE and buffer is Buffer.GRADS))
            for *ends, batch in edges
            for stage in ends
            if isinstance(stage, Operation)
        ]
        slots[buffer] = (max(times) - min(times)) // len(plan.operations) + 1
    # When `read` runs ahead, it reuses only a slot that a verdict has shown to be free.
    if plan.of_kind(Kind.READ)[0].lead:
        slots[Buffer.RAW] += 1 if plan.balances else 2  # iterations until that verdict
    return slots
