"""The two orders on a plan's work, for all iterations at once. Nothing is unrolled."""

import math
from bisect import bisect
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

    Each edge of the graph is as long as the number of lines that the host issues between its ends.
    The shortest path from a stream to an operation therefore starts at the last of that stream's
    work that precedes it, and as a stream keeps its order, all its earlier work does too.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.position = IssueOrder(plan).position
        self._places: dict[str, list[int]] = {stream: [] for stream in plan.streams}
        for operation, place in self.position.items():
            self._places[operation.stream].append(place)
        self.edges = [*self._stream_edges(), *self._wait_edges()]

    def precedes(self, first: Operation, second: Operation, distance: int) -> bool:
        """Whether `first` is done before `second`, as issued so many iterations later, starts."""
        return self.reaches((self.position[first], self.position[second], distance))

    def reaches(self, path: Edge) -> bool:
        start, end, _ = path
        shortest = self._from_stream[self._plan.operations[start].stream]
        return self._length(path) >= shortest.get(end, math.inf)

    def _length(self, path: Edge) -> int:
        start, end, distance = path
        return end - start + distance * len(self.position)

    @cached_property
    def _from_stream(self) -> dict[str, dict[int, float]]:
        graph: nx.DiGraph[int] = nx.DiGraph()
        # A later edge replaces an earlier one between the same nodes, so the shortest comes last.
        for edge in sorted(self.edges, key=self._length, reverse=True):
            if self._length(edge) > 0:  # a wait for work that is not yet issued orders nothing
                graph.add_edge(edge[0], edge[1], weight=self._length(edge))
        return {
            stream: nx.multi_source_dijkstra_path_length(graph, set(places))
            for stream, places in self._places.items()
        }

    def _stream_edges(self) -> Iterator[Edge]:
        """An operation precedes the next on its stream; on the host, the next on every stream."""
        for stream, places in self._places.items():
            for place in places if stream == HOST else places + self._places.get(HOST, []):
                following = places[bisect(places, place) % len(places)]
                yield place, following, int(following <= place)

    def _wait_edges(self) -> Iterator[Edge]:
        for wait in self._plan.waits:
            yield self.position[wait.target], self.position[wait.waiter], wait.distance
