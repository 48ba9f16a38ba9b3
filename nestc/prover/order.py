"""The two orders on a plan's work, for all iterations at once. Nothing is unrolled."""

from collections.abc import Iterator
from functools import cached_property

import networkx as nx

from nestc_runtime.plan import HOST, Operation, Plan

Edge = tuple[int, int, int]
"""From the operation at one position to that at another, so many iterations later."""


class IssueOrder:
    """The order in which the host issues work: that of a plain loop over the plan's lines."""

    def __init__(self, plan: Plan) -> None:
        self.position = {operation: place for place, operation in enumerate(plan.operations)}

    def time(self, operation: Operation, batch: int) -> int:
        """How many lines after iteration 0 begins the operation is issued for that batch."""
        return (batch - operation.lead) * len(self.position) + self.position[operation]

    def latest_batch(self, operation: Operation, before: Operation) -> int:
        """The last batch that `operation` was issued for, when iteration 0 reaches `before`."""
        return operation.lead - (self.position[operation] >= self.position[before])


class RunOrder:
    """What the streams guarantee: which work is done before which other work starts.

    Each edge of the graph carries a distance in iterations. With D its shortest distances,
    a of iteration i precedes b of iteration j exactly when j - i >= D[a][b].
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.position = IssueOrder(plan).position
        self.edges = [*self._stream_edges(), *self._wait_edges()]

    def precedes(self, first: Operation, second: Operation, distance: int) -> bool:
        return self.reaches((self.position[first], self.position[second], distance))

    def reaches(self, path: Edge) -> bool:
        start, end, distance = path
        return self._distances[start].get(end, distance + 1) <= distance

    @cached_property
    def _distances(self) -> dict[int, dict[int, float]]:
        graph: nx.DiGraph[int] = nx.DiGraph()
        # A later edge replaces an earlier one between the same nodes, so the shortest comes last.
        graph.add_weighted_edges_from(sorted(self.edges, key=lambda edge: -edge[2]))
        return dict(nx.all_pairs_dijkstra_path_length(graph))

    def _stream_edges(self) -> Iterator[Edge]:
        """An operation precedes the next on its stream; on the host, the next on every stream."""
        operations = self._plan.operations
        for stream in self._plan.streams:
            places = [place for place, other in enumerate(operations) if other.stream == stream]
            for place, operation in enumerate(operations):
                if operation.stream in (stream, HOST):
                    following = next((later for later in places if later > place), places[0])
                    yield place, following, int(following <= place)

    def _wait_edges(self) -> Iterator[Edge]:
        for wait in self._plan.waits:
            yield self.position[wait.target], self.position[wait.waiter], wait.distance
