"""How a group's rows lie in tensors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from nestc_runtime.core.indexing import host
from nestc_runtime.errors import StateError
from nestc_runtime.spec import DType, Group, Table
from nestc_runtime.tables.initial import initial_weights
from nestc_runtime.tables.kernels import Rows

DTYPES: Mapping[DType, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
HOST = torch.device("cpu")
FLOATS_AT_ONCE = 1 << 20  # work on a whole table goes in pieces, and needs no second copy of it


def empty_rows(
    group: Group, count: int, device: torch.device = HOST, pin_memory: bool = False
) -> Rows:
    empty = partial(torch.empty, device=device, pin_memory=pin_memory)
    return Rows(
        empty(count, group.dim, dtype=DTYPES[group.dtype]),
        empty(count, group.state_width, dtype=torch.float32),
    )


def named_columns(group: Group, rows: Rows) -> dict[str, Tensor]:
    """Views of `weight`, and of each part of the optimizer's state."""
    columns, first = {"weight": rows.weights}, 0
    for state in group.state:
        columns[state.name] = rows.state[:, first : first + state.width]
        first += state.width
    return columns


def initial_rows(group: Group, table: Table, ids: Tensor, seed: int) -> Rows:
    weights = initial_weights(table, ids, group.dim, seed, host.HOST).to(DTYPES[group.dtype])
    rows = Rows(weights, torch.empty(len(ids), group.state_width, dtype=torch.float32))
    columns = named_columns(group, rows)
    for state in group.state:
        columns[state.name].fill_(state.initial)
    return rows


def pieces(group: Group, count: int) -> Iterator[slice]:
    at_once = max(1, FLOATS_AT_ONCE // (group.dim + group.state_width))
    return (slice(first, min(first + at_once, count)) for first in range(0, count, at_once))


def row_bytes(group: Group) -> int:
    return group.dim * DTYPES[group.dtype].itemsize + group.state_width * torch.float32.itemsize


def checked_ids(name: str, ids: object) -> Tensor:
    """The ids of a dynamic table's rows, as int64."""
    if not isinstance(ids, Tensor) or ids.ndim != 1 or ids.is_floating_point():
        raise StateError(f"`{name}` must be a tensor of integers, one for each row")
    values = ids.to(HOST, torch.int64)
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) != len(values):
        raise StateError(f"`{name}` holds the id {int(distinct[counts > 1][0])} more than once")
    return values


def names_of(tables: Sequence[Table]) -> str:
    others = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
    return f"table `{tables[0].name}`{others}"
