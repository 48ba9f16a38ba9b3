"""What depends on what: among a plan's stages, and within the dense model."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import networkx as nx

from nestc.drawing.chart import COLOURS, in_turn
from nestc.drawing.words import effects
from nestc_dsl.program import Index, Node, Number, Program, Vector
from nestc_runtime.plan import Buffer, Operation, Plan, accesses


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
