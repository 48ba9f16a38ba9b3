"""The model as whole tensors on every rank, under the program's names."""

import difflib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from nestc_runtime.batches.torchrec import table_weight_name
from nestc_runtime.dense.state import is_extra_state
from nestc_runtime.errors import StateError
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.spec import Table
from nestc_runtime.tables.rows import checked_ids
from nestc_runtime.tables.shard import LAST_USED


def gather_weights(model: ShardedModel) -> dict[str, Tensor]:
    tables = {}
    for table in model.shard.tables:
        ids, tables[f"{table.name}.weight"] = _whole(model, table, "weight")
        if table.rows is None:
            tables[f"{table.name}.ids"] = ids
    dense = model.dense.state_dict().items()
    return tables | {name: value.to("cpu", copy=True) for name, value in dense}


def gather_optimizer_state(model: ShardedModel) -> dict[str, Tensor]:
    state = {
        f"{table.name}.weight.{name}": _whole(model, table, name)[1]
        for table in model.shard.tables
        for name in model.shard.columns(table)
        if name not in ("weight", LAST_USED)
    }
    for parameter, kept in model.dense.optimizer_state().items():
        state |= {f"{parameter}.{name}": x.to("cpu", copy=True) for name, x in kept.items()}
    return state


def load_weights(model: ShardedModel, weights: Mapping[str, Tensor], strict: bool) -> None:
    """Checks everything before it changes anything."""
    shard, dense = model.shard, model.dense.state_dict()
    tables = {f"{table.name}.weight": table for table in shard.tables}
    weights = _renamed(weights, tables.keys() | dense.keys())
    shapes = {name: tuple(value.shape) for name, value in dense.items()}
    ids = {}
    for name, table in tables.items():
        if table.rows is None:
            ids[name] = _ids_in(weights, table)
            shapes[f"{table.name}.ids"] = (len(ids[name]),)
        shapes[name] = (table.rows or len(ids[name]), shard.columns(table)["weight"].shape[1])
    _check(weights, shapes, strict)
    with torch.no_grad():
        for name, value in weights.items():
            if name in tables:
                given = ids[name] if name in ids else torch.arange(len(value))
                shard.clear(tables[name], but=given)
                shard.restore(tables[name], given, {"weight": value})
    model.dense.load_state_dict(weights)


def _ids_in(weights: Mapping[str, Tensor], table: Table) -> Tensor:
    """The ids of a dynamic table's rows, which must be given if its weights are."""
    ids, weight = f"{table.name}.ids", f"{table.name}.weight"
    if (ids in weights) != (weight in weights):
        raise StateError(f"table `{table.name}` is dynamic: give both `{ids}` and `{weight}`")
    return checked_ids(ids, weights.get(ids, torch.empty(0, dtype=torch.int64)))


def _renamed(weights: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    given: dict[str, str] = {}
    for key in weights:
        if (first := given.setdefault(name := table_weight_name(key, own), key)) != key:
            raise StateError(f"`{first}` and `{key}` would both be `{name}`")
    return {name: weights[key] for name, key in given.items()}


def _check(
    weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], strict: bool
) -> None:
    for name, value in weights.items():
        if name not in shapes:
            nearest = difflib.get_close_matches(str(name), shapes, n=1)
            hint = f"; did you mean `{nearest[0]}`?" if nearest else ""
            raise StateError(f"the model has no weight `{name}`{hint}")
        if not isinstance(value, Tensor):
            raise StateError(f"`{name}` must be a tensor, not {type(value).__name__}")
        if tuple(value.shape) != shapes[name] and not is_extra_state(name):
            raise StateError(
                f"`{name}` must have shape {list(shapes[name])}, not {list(value.shape)}"
            )
    if strict and (missing := [name for name in shapes if name not in weights]):
        raise StateError(
            f"the weights lack `{'`, `'.join(missing[:5])}`; pass strict=False to load only some"
        )


def _whole(model: ShardedModel, table: Table, name: str) -> tuple[Tensor, Tensor]:
    """The ids of every rank's rows, in order, and one column of those rows."""
    shard, network = model.shard, model.network
    pieces = [(torch.empty(0, dtype=torch.int64), shard.columns(table)[name])]
    pieces += [(ids, columns[name]) for ids, columns in shard.dump(table)]
    ids, values = (
        torch.cat(list(network.all_gather(torch.cat(own)))) for own in zip(*pieces, strict=True)
    )
    ids, order = ids.sort()
    return ids, values[order]
