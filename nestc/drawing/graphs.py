"""The graphs of a plan's stages and of the dense model, laid out in layers by Sugiyama's method."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product
from statistics import fmean

import networkx as nx
from markupsafe import Markup

from nestc.drawing.chart import COLOURS, in_turn
from nestc.drawing.markup import CHARACTER, arrowhead, box, details, path, picture, tag, text
from nestc.drawing.words import effects
from nestc_dsl.program import Index, Node, Number, Program, Vector
from nestc_runtime.plan import Buffer, Operation, Plan, accesses

_HEIGHT, _ROW, _GAP, _PAD = 36, 50, 28, 4
_LOOP = 11  # between the edges that run back underneath
_SWEEPS = 4


@dataclass(frozen=True)
class Vertex:
    name: str
    remark: str
    details: tuple[str, ...]
    colour: int | None = None


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    details: tuple[str, ...] = ()
    carried: bool = False  # to a later batch


@dataclass(frozen=True)
class Graph:
    """A directed graph, which is acyclic apart from its carried edges."""

    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]


def stage_graph(plan: Plan) -> Graph:
    """Operations that differ only in their number are one vertex. No edge is implied by a path."""
    alike: dict[Operation, list[Operation]] = defaultdict(list)
    for operation in in_turn(plan):
        alike[Operation(operation.kind, lead=operation.lead, primes=operation.primes)].append(
            operation
        )
    stages, names = list(alike.values()), [stage.name for stage in alike]
    buffers: dict[tuple[int, int, bool], list[Buffer]] = defaultdict(list)
    for writer, reader, carried, buffer in _flows(plan, stages):
        buffers[writer, reader, carried].append(buffer)
    within: nx.DiGraph[int] = nx.DiGraph((a, b) for a, b, carried in buffers if not carried)
    direct, edges = nx.transitive_reduction(within), []
    for (a, b, carried), used in buffers.items():
        if carried or direct.has_edge(a, b):
            ends = f"{names[a]} → {names[b]}{' of a later batch' if carried else ''}"
            edges.append(Edge(a, b, (ends, f"through {', '.join(used)}"), carried))
    return Graph(tuple(map(partial(_stage, plan), names, stages)), tuple(edges))


def _flows(plan: Plan, stages: list[list[Operation]]) -> Iterator[tuple[int, int, bool, Buffer]]:
    """The edges from each stage that writes a buffer to the stages that read what it wrote."""
    uses: dict[Buffer, set[tuple[int, bool, bool]]] = defaultdict(set)
    for number, stage in enumerate(stages):
        for access in (each for operation in stage for each in accesses(operation, plan)):
            uses[access.buffer].add((number, access.changes, access.batch < 0))
    uses.pop(Buffer.NETWORK, None)  # it orders collectives, but no result flows through it
    for buffer, used in uses.items():
        writers = sorted({stage for stage, changes, _ in used if changes})
        readers = sorted({(stage, behind) for stage, _, behind in used})
        for writer, (reader, behind) in product(writers, readers):
            if writer < reader and not behind:
                yield writer, reader, False, buffer
            elif writer == writers[-1] != reader and (behind or not buffer.is_ring):
                yield writer, reader, True, buffer


def _stage(plan: Plan, name: str, operations: list[Operation]) -> Vertex:
    streams = ", ".join(dict.fromkeys(operation.stream for operation in operations))
    lines = (f"{_some(list(map(str, operations)))} on {streams}", *effects(operations, plan))
    return Vertex(_times(name, len(operations)), streams, lines, operations[0].lead % COLOURS)


def model_graph(program: Program) -> Graph:
    """What the loss is computed from. Operations that a range repeats are one vertex."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    numbers: dict[Hashable, int] = {}
    place: dict[Node, int] = {}
    for node in program.needed_by(loss.node for loss in program.losses):
        if not isinstance(node.type, Number):
            arguments = frozenset(place[argument] for argument in node.args if argument in place)
            key = node.op, re.sub(r"\d+", "", _subject(node)), arguments
            groups[key].append(node)
            place[node] = numbers.setdefault(key, len(numbers))
    ends = {(place[a], number) for node, number in place.items() for a in node.args if a in place}
    return Graph(tuple(map(_operation, groups.values())), tuple(Edge(*e) for e in sorted(ends)))


def _subject(node: Node) -> str:
    """The input or table that it reads, or else the statement that holds it."""
    if isinstance(node.type, Index):
        return node.type.ids.input
    return str(node.options.get("name") or node.options.get("table") or node.statement or "")


def _operation(nodes: list[Node]) -> Vertex:
    first, names = nodes[0], list(dict.fromkeys(map(_subject, nodes)))
    lines = [f"{first.op}: {_some(names)}" if any(names) else first.op]
    if isinstance(first.type, Vector):
        lines.append(
            f"{first.type.width} wide, for each {'token' if first.type.tokens else 'sample'}"
        )
    if len(nodes) == 1:
        lines += (f"{key} = {value}" for key, value in first.options.items() if value is not None)
    colour = 1 if first.op == "lookup" else 0 if first.args else None
    return Vertex(_times(first.op, len(nodes)), _some(names), tuple(lines), colour)


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} … {names[-1]}"


def _times(name: str, count: int) -> str:
    return name if count == 1 else f"{name} \N{MULTIPLICATION SIGN}{count}"


def graph_svg(graph: Graph, label: str) -> Markup:
    layout = _Layout(graph)
    carried = sorted((e for e in graph.edges if e.carried), key=lambda e: abs(e.source - e.target))
    parts = [
        *(layout.edge(edge) for edge in graph.edges if not edge.carried),
        *(layout.loop(edge, number) for number, edge in enumerate(carried)),
        *(layout.vertex(number, vertex) for number, vertex in enumerate(graph.vertices)),
    ]
    return picture(
        label, layout.right, layout.bottom + _LOOP * len(carried) + _PAD, parts, alone=False
    )


class _Layout:
    """An edge that crosses a layer takes a place in it, so it runs through no vertex."""

    def __init__(self, graph: Graph) -> None:
        self._layer = _layers(graph)
        self._routes = {edge: self._route(edge) for edge in graph.edges if not edge.carried}
        columns: list[list[int]] = [[] for _ in range(max(self._layer, default=-1) + 1)]
        for point, layer in enumerate(self._layer):
            columns[layer].append(point)
        rows = _rows(columns, [link for route in self._routes.values() for link in pairwise(route)])
        self._y = {point: _PAD + _HEIGHT / 2 + _ROW * row for point, row in rows.items()}
        self._widths = [
            max(_width(graph.vertices[point]) for point in column if point < len(graph.vertices))
            for column in columns
        ]
        self._lefts = list(
            accumulate((width + _GAP for width in self._widths), initial=float(_PAD))
        )
        self.right = self._lefts[-1]
        self.bottom = max(self._y.values(), default=0) + _HEIGHT / 2

    def _route(self, edge: Edge) -> list[int]:
        first = len(self._layer)
        self._layer += range(self._layer[edge.source] + 1, self._layer[edge.target])
        return [edge.source, *range(first, len(self._layer)), edge.target]

    def _sides(self, point: int) -> tuple[float, float]:
        layer = self._layer[point]
        return self._lefts[layer], self._lefts[layer] + self._widths[layer]

    def vertex(self, number: int, vertex: Vertex) -> Markup:
        (left, right), y = self._sides(number), self._y[number]
        middle = (left + right) / 2
        return tag(
            "g",
            "node" if vertex.colour is None else f"node c{vertex.colour}",
            details(vertex.details),
            box("", left, y - _HEIGHT / 2, right - left, _HEIGHT, 6),
            text("strong middle", middle, y + (-2 if vertex.remark else 4), vertex.name),
            text("small middle", middle, y + 12, vertex.remark),
        )

    def edge(self, edge: Edge) -> Markup:
        steps: list[str | float] = ["M", self._sides(edge.source)[1], self._y[edge.source]]
        for before, after in pairwise(self._routes[edge]):
            x0, x1, y = self._sides(before)[1], self._sides(after)[0] - 4, self._y[after]
            steps += ["H", x0, "C", (x0 + x1) / 2, self._y[before], (x0 + x1) / 2, y, x1, y]
        head = arrowhead(self._sides(edge.target)[0], self._y[edge.target], 1, 0, 5.5)
        return tag("g", "edge", details(edge.details), path("shaft", *steps), head)

    def loop(self, edge: Edge, number: int) -> Markup:
        """Draws an edge to a later batch, which runs back underneath the graph."""
        right, left = self._sides(edge.source)[1], self._sides(edge.target)[0]
        y0, y1 = (self._y[end] + _HEIGHT / 3 for end in (edge.source, edge.target))
        out, floor = 9 + 4 * (number % 4), self.bottom + _LOOP * (number + 1)
        steps = ("M", right, y0, "h", out, "V", floor, "H", left - out, "V", y1, "H", left - 4)
        head = arrowhead(left, y1, 1, 0, 5.5)
        return tag("g", "edge carried", details(edge.details), path("shaft", *steps), head)


def _layers(graph: Graph) -> list[int]:
    """Each vertex lies after all that lead to it, and an input just before its first use."""
    order: nx.DiGraph[int] = nx.DiGraph()
    order.add_nodes_from(range(len(graph.vertices)))
    order.add_edges_from((edge.source, edge.target) for edge in graph.edges if not edge.carried)
    layers = {v: n for n, layer in enumerate(nx.topological_generations(order)) for v in layer}
    for vertex in order:
        if order.succ[vertex] and not order.pred[vertex]:
            layers[vertex] = min(layers[later] for later in order.successors(vertex)) - 1
    return [layers[vertex] for vertex in order]


def _rows(columns: Sequence[list[int]], links: Sequence[tuple[int, int]]) -> dict[int, float]:
    """Sweeps to and fro, moving each point towards the mean of its neighbours."""
    order: nx.DiGraph[int] = nx.DiGraph(links)
    rows = {point: float(row) for column in columns for row, point in enumerate(column)}
    order.add_nodes_from(rows)
    for sweep in range(2 * _SWEEPS + 1):
        neighbours = order.pred if sweep % 2 == 0 else order.succ
        for column in columns[:: -1 if sweep % 2 else 1]:
            wanted = {p: fmean([rows[n] for n in neighbours[p]] or [rows[p]]) for p in column}
            rows.update(_spread(wanted))
    top = min(rows.values(), default=0)
    return {point: row - top for point, row in rows.items()}


def _spread(wanted: dict[int, float]) -> Iterator[tuple[int, float]]:
    """Moves points at least one row apart, keeping their mean position."""
    points = sorted(wanted, key=wanted.__getitem__)
    rows = list(accumulate((wanted[p] for p in points), lambda above, row: max(above + 1, row)))
    shift = fmean(rows) - fmean(wanted.values())
    return ((point, row - shift) for point, row in zip(points, rows, strict=True))


def _width(vertex: Vertex) -> float:
    return 16 + CHARACTER * max(13.5 * len(vertex.name), 10.5 * len(vertex.remark))
