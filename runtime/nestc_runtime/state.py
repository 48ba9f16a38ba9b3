"""The model as whole tensors on every rank, under the program's names."""

import difflib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from nestc_runtime.batches.torchrec import table_weight_name
from nestc_runtime.errors import StateError
from nestc_runtime.pipeline import Pipeline
from nestc_runtime.spec import Table


def gather_weights(pipeline: Pipeline) -> dict[str, Tensor]:
    model = pipeline.model
    tables = {
        f"{table.name}.weight": _whole(pipeline, table, "weight") for table in pipeline.shard.tables
    }
    dense = model.graph.state_dict().items()
    return tables | {model.public_name(key): value.to("cpu", copy=True) for key, value in dense}


def gather_optimizer_state(pipeline: Pipeline) -> dict[str, Tensor]:
    model = pipeline.model
    state = {
        f"{table.name}.weight.{name}": _whole(pipeline, table, name)
        for table in pipeline.shard.tables
        for name in pipeline.shard.columns(table)
        if name != "weight"
    }
    for key, parameter in model.graph.named_parameters():
        kept = model.optimizer.state.get(parameter, {}) if model.optimizer else {}
        for name, value in kept.items():
            if isinstance(value, Tensor):
                state[f"{model.public_name(key)}.{name}"] = value.to("cpu", copy=True)
    return state


def load_weights(pipeline: Pipeline, weights: Mapping[str, Tensor], strict: bool) -> None:
    """Checks everything before it changes anything."""
    shard, model = pipeline.shard, pipeline.model
    tables = {f"{table.name}.weight": table for table in shard.tables}
    dense = {model.public_name(key): value for key, value in model.graph.state_dict().items()}
    shapes = {name: (t.rows, shard.columns(t)["weight"].shape[1]) for name, t in tables.items()}
    weights = _renamed(weights, tables.keys() | dense.keys())
    _check(weights, shapes | {name: tuple(value.shape) for name, value in dense.items()}, strict)
    with torch.no_grad():
        for name, value in weights.items():
            if name in tables:
                shard.restore(tables[name], torch.arange(len(value)), {"weight": value})
            else:
                dense[name].copy_(value)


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
        if tuple(value.shape) != shapes[name]:
            raise StateError(
                f"`{name}` must have shape {list(shapes[name])}, not {list(value.shape)}"
            )
    if strict and (missing := [name for name in shapes if name not in weights]):
        raise StateError(
            f"the weights lack `{'`, `'.join(missing[:5])}`; pass strict=False to load only some"
        )


def _whole(pipeline: Pipeline, table: Table, name: str) -> Tensor:
    """One column of every rank's rows, in the order of their ids."""
    shard, network = pipeline.shard, pipeline.network
    pieces = [(torch.empty(0, dtype=torch.int64), shard.columns(table)[name])]
    pieces += [(ids, columns[name]) for ids, columns in shard.dump(table)]
    ids, values = (
        torch.cat(list(network.all_gather(torch.cat(own)))) for own in zip(*pieces, strict=True)
    )
    return values[ids.argsort()]
