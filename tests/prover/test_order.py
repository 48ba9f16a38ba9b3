"""The order for all iterations at once is that of the loop unrolled."""

import itertools
import random
from dataclasses import replace

import networkx as nx
import pytest

from nestc.prover.order import RunOrder
from nestc_runtime.plan import HOST, Kind, Operation, Plan, Wait

ITERATIONS = 5


def any_plan(seed):
    draw = random.Random(seed)
    streams = [HOST, "a", "b", "c"][draw.randrange(2) :]
    operations = tuple(Operation(Kind.SYNC, n, stream=draw.choice(streams)) for n in range(1, 8))
    plan = Plan("any", 1, operations)
    pairs = (draw.sample(operations, 2) for _ in range(draw.randrange(6)))
    waits = (Wait(b, a, draw.randrange(a.number > b.number, 3)) for a, b in pairs)
    return replace(plan, waits=tuple(waits))


def unrolled(plan):
    jobs = list(itertools.product(range(ITERATIONS), plan.operations))
    graph = nx.DiGraph(
        (first, second)
        for first, second in itertools.combinations(jobs, 2)
        if first[1].stream in (HOST, second[1].stream)
    )
    graph.add_edges_from(
        ((t - wait.distance, wait.target), (t, wait.waiter))
        for wait in plan.waits
        for t in range(ITERATIONS)
    )
    return graph


@pytest.mark.parametrize("seed", range(30))
def test_precedes(seed):
    plan = any_plan(seed)
    graph, order = unrolled(plan), RunOrder(plan)
    for first in plan.operations:
        later = {(0, first), *nx.descendants(graph, (0, first))}
        for t, second in itertools.product(range(-1, ITERATIONS), plan.operations):
            assert order.precedes(first, second, t) == ((t, second) in later)
