"""`nestc.from_torchrec`: writes a program for a TorchRec model, and trains it like any other."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nestc
from nestc.cluster import Cluster, read_cluster
from nestc.importing import PathLike, compile
from nestc_runtime.errors import ModuleError
from nestc_runtime.model.torchrec.tables import (
    LONGEST_LIST,
    Embeddings,
    EmbeddingTable,
    embeddings_of,
)

# A larger table on the `meta` device is split by rows: that is how users say that it may not fit.
_LARGEST_WHOLE_TABLE = 2**27  # bytes


def from_torchrec(
    model: Any,
    *,
    sparse: str | None = None,
    dense_optimizer: Callable[..., Any] | None = None,
    settings: Mapping[str, object] | None = None,
    count: Callable[[Any], object] | None = None,
    exact: bool = True,
    pooling_factor: float = 20,
    cluster: PathLike | Cluster | None = None,
    seed: int = 0,
    **options: Any,
) -> "nestc.TorchRecTrainer":
    """A trainer for a copy of `model`, whose `forward(batch)` returns its mean loss.

    `sparse` is the tables' optimizer and `settings` are those of `train` and `schedule`, all as a
    program spells them. `count(batch)` gives the number of terms in a loss that is not a mean over
    samples. `exact=False` allows dropout, batch norm and anything else that mixes samples.

    `pooling_factor`, the ids in a typical list, and `cluster` guide the sharding and the schedule,
    and change no result. The other options are those of any `Trainer`.
    """
    embeddings, overrides = embeddings_of(model), dict(settings or {})
    if sparse is not None:
        overrides["sparse"] = sparse
    named = {key.rpartition(".")[2]: str(value) for key, value in overrides.items()}
    _check(embeddings, named, pooling_factor)
    if not exact and "micro_batches" not in named:  # their number is part of the model's meaning
        overrides["micro_batches"] = 1
    if not isinstance(cluster, Cluster):
        cluster = read_cluster(None if cluster is None else Path(cluster).expanduser())
    text = program_text(type(model).__name__, embeddings, exact, "shard" not in named)
    cluster = replace(cluster, list_fill=pooling_factor / LONGEST_LIST)
    package = compile(source=text, overrides=overrides, cluster=cluster)
    options["dense_optimizer"] = dense_optimizer
    return nestc.TorchRecTrainer(model, embeddings, package, text, count, exact, seed, **options)


def program_text(model: str, embeddings: Embeddings, exact: bool, splits_large: bool) -> str:
    """The model is one `module`. The trainer calls it with the rows, inside the user's batch."""
    lookups = dict.fromkeys(
        ("sum({})" if layer.is_summed else "{}").format(f"{layer.table}[{embeddings.inputs[x]}]")
        for layer in embeddings.layers
        for x in layer.features
    )
    path = "model:" + re.sub(r"\W", "_", model, flags=re.ASCII)
    arguments = [f'"{path}"', *lookups, "out = 1", *["exact = false"] * (not exact)]
    lines = [
        "pipeline torchrec_model\n",
        *(f"input {name} : ids(max = {LONGEST_LIST:_})" for name in embeddings.inputs.values()),
        "",
        *(_declaration(table, splits_large) for table in embeddings.tables),
        "\ngraph {\n  terms = module(",
        *(f"    {argument}," for argument in arguments),
        "  )\n}\n",
        "loss average(terms)",
        "metric loss = average(terms)",
        "output terms = terms\n",
    ]
    return "\n".join(lines)


def _declaration(table: EmbeddingTable, splits_large: bool) -> str:
    (rows, dim), (low, high) = table.weight.shape, table.init_range
    init = f"uniform({low!r}, {high!r})" if low != high else f"constant({low!r})"
    options = [f"rows = {rows:_}", f"dim = {dim}", f"init = {init}"]
    if table.dtype != "fp32":
        options.append(f"dtype = {table.dtype}")
    if not table.weight.requires_grad:
        options.append("frozen = true")
    if splits_large and table.weight.is_meta and table.weight.nbytes > _LARGEST_WHOLE_TABLE:
        options.append("shard = rows")
    return f"table {table.name} ({', '.join(options)})"


def _check(embeddings: Embeddings, settings: Mapping[str, str], pooling_factor: float) -> None:
    if not (math.isfinite(pooling_factor) and 0 < pooling_factor <= LONGEST_LIST):
        raise ValueError(f"`pooling_factor` must be a list's mean length, not {pooling_factor}")
    if settings.get("balance") == "tokens":
        raise ModuleError(
            "`balance = tokens` moves samples between ranks, and a TorchRec model's batches stay "
            "on the rank that read them\nhelp: leave `balance` out"
        )
    for table in embeddings.tables:
        if "sparse" not in settings and hasattr(table.weight, "_optimizer_classes"):
            raise ModuleError(
                f"`{table.keys[0]}` has an optimizer from `apply_optimizer_in_backward`, which "
                'nestc does not use\nhelp: name it, as in `sparse="rowwise_adagrad(lr = 0.02)"`'
            )
