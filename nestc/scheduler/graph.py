"""The dependency graph of one step: its stages, their buffers and the dense operations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import networkx as nx

from nestc.prover.conflicts import conflicts
from nestc.scheduler.settings import Settings
from nestc.scheduler.stages import stages
from nestc_dsl.program import Node, Program
from nestc_runtime.plan import Buffer, Kind, Operation, Plan, accesses

Graph: TypeAlias = "nx.MultiDiGraph[Operation | Buffer | Node]"


def dependency_graph(settings: Settings, program: Program | None = None) -> Graph:
    """Stages come in the order of a plain loop.

    An edge between a stage and a buffer has the `batch` whose slot is used, counted from the
    stage's own. An edge between stages says that the first must be done, for the batch `behind`
    batches earlier, before the second starts.
    """
    graph: Graph = nx.MultiDiGraph()
    operations = stages(settings)
    plan = Plan(settings.name, settings.micro_batches, operations, tables=settings.tables)
    graph.add_nodes_from(operations)
    for operation in operations:
        for access in accesses(operation, plan):
            ends = (operation, access.buffer) if access.changes else (access.buffer, operation)
            graph.add_edge(*ends, batch=access.batch)
    for first, second, behind in _dependences(operations, settings):
        graph.add_edge(first, second, behind=behind)
    if program is not None:
        graph.add_edges_from(_dense_edges(program))
    return graph


def _dependences(
    operations: Sequence[Operation], settings: Settings
) -> Iterator[tuple[Operation, Operation, int]]:
    """The conflicts of a plain loop with a slot for every batch. Any pipeline must keep them."""
    # Operations of one kind stay in order, so the last conflict with each kind covers the rest.
    # Keys are routed a batch ahead even there, since a stage may select by the next batch's.
    routed = operations[: [o.kind for o in operations].index(Kind.ROUTE) + 1]
    stage_of = {replace(o, lead=o in routed, stream=f"{o.kind}{o.lead}"): o for o in operations}
    plain = Plan(settings.name, settings.micro_batches, tuple(stage_of), tables=settings.tables)
    for stream in plain.streams:
        alike = (stage for operation, stage in stage_of.items() if operation.stream == stream)
        yield from ((first, second, 0) for first, second in pairwise(alike))
    (result,) = (o for o in operations if o.kind is Kind.YIELD)
    # The user must not see the next step's changes.
    yield from ((result, o, 1) for o in operations if o.kind in (Kind.STEP, Kind.UPDATE))
    for conflict in conflicts(plain):
        if conflict.reuses_slot or conflict.buffer is Buffer.NETWORK:
            continue  # these constrain whichever order is chosen, not the choice
        first, second = stage_of[conflict.first.operation], stage_of[conflict.second.operation]
        if settings.staleness and (conflict.buffer, second.kind) == (Buffer.RESIDENT, Kind.ROWS):
            yield second, first, -settings.staleness  # exactly as stale as a cached row
        elif not (second.kind is Kind.RETRIEVE and 0 < conflict.behind <= settings.staleness):
            yield first, second, conflict.behind


def _dense_edges(program: Program) -> Iterator[tuple[Buffer | Node, Buffer | Node]]:
    for node in program.needed_by(loss.node for loss in program.losses):
        yield from ((argument, node) for argument in node.args)
        if node.op in ("input", "lookup"):
            yield Buffer.ROWS if node.op == "lookup" else Buffer.BATCH, node
    for loss in program.losses:
        yield from ((loss.node, Buffer.GRADS), (loss.node, Buffer.PARTIALS))
