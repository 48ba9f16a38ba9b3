"""`nestc.from_torchrec`: writes a program for a TorchRec model, and trains it like any other."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nestc
from nestc.cluster import Cluster
from nestc.importing import PathLike, as_written
from nestc.torchrec.planner import Planner
from nestc.torchrec.program import program_of
from nestc_runtime.errors import ModuleError, OptimizerError
from nestc_runtime.model.torchrec.tables import (
    LONGEST_LIST,
    Embeddings,
    embeddings_of,
)


def from_torchrec(
    model: Any,
    *,
    sparse: str | None = None,
    dense_optimizer: Callable[..., Any] | None = None,
    settings: Mapping[str, object] | None = None,
    count: Callable[[Any], object] | None = None,
    exact: bool = True,
    pooling_factor: float | None = None,
    cluster: PathLike | Cluster | None = None,
    **options: Any,
) -> "nestc.TorchRecTrainer":
    """A trainer for a copy of `model`, whose `forward(batch)` returns its mean loss.

    `sparse` is the tables' optimizer and `settings` are those of `train` and `schedule`, all as a
    program spells them. `count(batch)` gives the number of terms in a loss that is not a mean over
    samples. `exact=False` allows dropout, batch norm and anything else that mixes samples.

    `pooling_factor`, the ids in a typical list, and `cluster` guide the sharding and the schedule,
    and change no result. The other options are those of any `Trainer`.
    """
    _check_functions(count, dense_optimizer)
    embeddings = embeddings_of(model)
    overrides = {key: as_written(value) for key, value in (settings or {}).items()}
    if sparse is not None:
        if not isinstance(sparse, str):
            raise TypeError(f'`sparse` is text, such as "rowwise_adagrad(lr = 0.02)", not {sparse}')
        overrides["sparse"] = sparse
    named = {key.rpartition(".")[2]: text for key, text in overrides.items()}
    _check(embeddings, named, pooling_factor)
    if not exact and named.get("micro_batches", "auto") == "auto":  # batch norm would see a choice
        overrides["schedule.micro_batches"] = "1"
    machines = cluster if isinstance(cluster, Cluster | None) else Path(cluster).expanduser()
    planner = Planner(program_of(model, embeddings, exact, overrides), machines, pooling_factor)
    options["dense_optimizer"] = dense_optimizer
    return nestc.TorchRecTrainer(model, embeddings, planner, count, exact, **options)


def _check_functions(count: object, dense_optimizer: object) -> None:
    if count is not None and not callable(count):
        raise TypeError(
            "`count` must be a function from a batch to the number of terms in its loss, not "
            f"{type(count).__name__}; leave it out if the loss is a mean over samples"
        )
    if dense_optimizer is not None and not callable(dense_optimizer):
        raise OptimizerError(
            f"`dense_optimizer` must be a function, not {type(dense_optimizer).__name__}: for "
            "example, `lambda named: torch.optim.Adam([x for _, x in named])`"
        )


def _check(
    embeddings: Embeddings, settings: Mapping[str, str], pooling_factor: float | None
) -> None:
    if pooling_factor is not None and not 0 < pooling_factor <= LONGEST_LIST:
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
