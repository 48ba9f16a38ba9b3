"""What depends on what: among a plan's stages, and within the dense model."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product

import networkx as nx

from nestc.drawing.chart import COLOURS
from nestc.drawing.words import effects
from nestc.prover.order import IssueOrder
from nestc_dsl.program import Index, Node, Number, Program, Vector
from nestc_runtime.plan import Buffer, Kind, Operation, Plan, accesses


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
    details: str = ""
    carried: bool = False  # to a later batch


@dataclass(frozen=True)
class Graph:
    """Without the carried edges, there is no cycle."""

    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]


def stage_graph(plan: Plan) -> Graph:
    """A vertex for each kind of operation, and no edge that a longer path implies."""
    issue = IssueOrder(plan)
    operations = sorted(plan.operations, key=lambda operation: issue.time(operation, 0))
    kinds = list(dict.fromkeys(operation.kind for operation in operations))
    buffers: dict[tuple[int, int, bool], list[Buffer]] = defaultdict(list)
    for writer, reader, carried, buffer in _flows(plan, kinds):
        buffers[writer, reader, carried].append(buffer)
    within: nx.DiGraph[int] = nx.DiGraph((a, b) for a, b, carried in buffers if not carried)
    direct = nx.transitive_reduction(within)
    edges = (
        Edge(
            a, b, f"{kinds[a]} → {kinds[b]}{' of a later batch' * carried}\nthrough {via}", carried
        )
        for (a, b, carried), via in ((key, ", ".join(used)) for key, used in buffers.items())
        if carried or direct.has_edge(a, b)
    )
    return Graph(tuple(_stage(plan.of_kind(kind), plan) for kind in kinds), tuple(edges))


def _flows(plan: Plan, kinds: list[Kind]) -> Iterator[tuple[int, int, bool, Buffer]]:
    """From a stage that changes a buffer to one that sees the change, perhaps in a later batch."""
    for buffer in Buffer:
        uses = {
            (kinds.index(operation.kind), access.changes, access.batch < 0)
            for operation in plan.operations
            for access in accesses(operation, plan)
            if access.buffer is buffer and buffer is not Buffer.NETWORK
        }
        writers = sorted({stage for stage, changes, _ in uses if changes})
        readers = sorted({(stage, behind) for stage, _, behind in uses})
        for writer, (reader, behind) in product(writers, readers):
            if writer < reader and not behind:
                yield writer, reader, False, buffer
            elif writer == writers[-1] != reader and (behind or not buffer.is_ring):
                yield writer, reader, True, buffer


def _stage(operations: tuple[Operation, ...], plan: Plan) -> Vertex:
    first, times = operations[0], f" \N{MULTIPLICATION SIGN}{len(operations)}"
    streams = ", ".join(dict.fromkeys(operation.stream for operation in operations))
    return Vertex(
        f"{first.kind}{times if len(operations) > 1 else ''}",
        streams,
        (f"{_some(list(map(str, operations)))} on {streams}", *effects(operations, plan)),
        first.lead % COLOURS,
    )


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
    times = f" \N{MULTIPLICATION SIGN}{len(nodes)}" if len(nodes) > 1 else ""
    colour = 1 if first.op == "lookup" else 0 if first.args else None
    return Vertex(f"{first.op}{times}", _some(names), tuple(lines), colour)


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} … {names[-1]}"
