"""Work from `--costs`: one whole step's milliseconds for each kind of operation."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from nestc.figures import FiguresError, Limits, checked_figures, read_figures, syntax_error
from nestc.simulator.events import Resource, Work
from nestc.workload import TableLoad
from nestc_runtime.plan import Kind, Operation, Plan

Costs = Mapping[Kind, float]

_RESOURCES = {
    Kind.BALANCE: Resource.NETWORK,
    Kind.PREFETCH: Resource.CPU,
    Kind.H2D: Resource.BUS,
    Kind.ROUTE: Resource.NETWORK,
    Kind.RETRIEVE: Resource.HOST_MEMORY,
    Kind.SYNC: Resource.DEVICE_MEMORY,
    Kind.ROWS: Resource.NETWORK,
    Kind.DENSE: Resource.COMPUTE,
    Kind.GRADIENTS: Resource.NETWORK,
    Kind.MERGE: Resource.NETWORK,
    Kind.ALLREDUCE: Resource.NETWORK,
    Kind.UPDATE: Resource.DEVICE_MEMORY,
    Kind.WRITEBACK: Resource.HOST_MEMORY,
}
_LIMITS = {kind.value: Limits(0, 1e12) for kind in _RESOURCES}


def read_costs(source: str) -> Costs:
    """Reads the value of --costs: the path of a JSON file, or the JSON itself."""
    is_inline = source.lstrip().startswith("{")
    name, text = ("--costs", source) if is_inline else (source, read_figures(Path(source)))
    try:
        stated = json.loads(text, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError) as error:
        raise syntax_error(name, "JSON", text, error) from error
    if not isinstance(stated, _Pairs):
        raise FiguresError(f'{name} must be a JSON object, such as {{"dense": 40, "rows": 10}}')
    figures = checked_figures(dict(stated), _LIMITS, name)
    for key, times in Counter(key for key, _ in stated).items():
        if times > 1:
            raise FiguresError(f"{name}: `{key}` is given {times} times")
    return {Kind(key): ms for key, ms in figures.items()}


class _Pairs(list[tuple[str, object]]):
    """A JSON object that keeps a repeated key."""


def work_from(costs: Costs, plan: Plan, tables: Sequence[TableLoad] = ()) -> Work:
    """A cost splits evenly over micro-batches.

    Operations that divide one piece of work by key share its cost as they share its keys.
    """
    pieces: dict[tuple[Kind, int | None], list[Operation]] = defaultdict(list)
    for operation in plan.operations:
        kind, number = plan.exchange_of(operation)
        if kind in costs:
            pieces[kind, number if kind.per_micro_batch else None].append(operation)
    work = {}
    for (kind, _), operations in pieces.items():
        ms = costs[kind] / (plan.micro_batches if kind.per_micro_batch else 1)
        sizes = [_size(operation, plan, tables) for operation in operations]
        for operation, size in zip(operations, sizes, strict=True):
            share = size / sum(sizes) if any(sizes) else 1 / len(sizes)
            work[operation] = [{_RESOURCES[kind]: ms * share}]
    return work


def _size(operation: Operation, plan: Plan, tables: Sequence[TableLoad]) -> float:
    if plan.exchange_of(operation)[0].per_micro_batch:
        return sum(load.moved(operation, plan) * load.vector_bytes for load in tables)
    return sum(load.owned(operation.keys) * load.row_bytes for load in tables)
