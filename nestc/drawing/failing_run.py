"""A run of a refuted plan in which the events of its counterexample happen, in their order.

Timing the plan would not do: a race is lost only if some operation is late.
"""

from itertools import pairwise

import networkx as nx

from nestc.prover import Counterexample
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.plan.timeline import Span, Timeline, issued_predecessors

_AROUND = 3  # iterations before and after the events

_Job = tuple[Operation, int]


def failing_run(plan: Plan, counterexample: Counterexample) -> Timeline:
    """Each operation starts as soon as it may, and lasts long enough to hold its name."""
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
