"""Loads a checkpoint into a model. Each function is a collective, and a refusal changes nothing."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.fit import WEIGHTS_ONLY, check_fit, describe, program_of
from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.checkpoints.saving import begin_changes
from nestc_runtime.checkpoints.source import Source, reading_together
from nestc_runtime.distributed.agreement import together
from nestc_runtime.errors import StateError, warn
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.tables.shard import LAST_USED

_NOTED_SETTINGS = 5


def load(model: ShardedModel, given: Path, weights_only: bool = False) -> Checkpoint:
    """With `weights_only`, the model keeps its optimizer state, its step count and its seed."""
    with reading_together(model.network, given) as checkpoint:
        _check(model, checkpoint, weights_only)
        source, manifest = Source(model, checkpoint, model.shard.tables), checkpoint.manifest
        if not weights_only:
            source.everywhere(lambda: _check_optimizer(model.dense, source))

        def restore_all() -> None:
            if not weights_only:
                model.resume(manifest.steps, manifest.seed)
                _restore_optimizer(model.dense, source)
            _restore_weights(model, source, ["weight"] if weights_only else None)
            for table, columns in () if weights_only else source.counters():
                model.shard.restore_counters(table, columns)

        change(model, source, restore_all)
    if not weights_only:
        begin_changes(model, checkpoint.folder, manifest.sha256)
    return checkpoint


def load_for_inference(
    model: ShardedModel, given: Path, held: Checkpoint | None = None
) -> Checkpoint:
    """Makes the model predict as the saved one would, whatever their optimizers are.

    `held` is what this function returned last, if the model has not changed since. Then a
    checkpoint that adds to that one costs only its increments.
    """
    with reading_together(model.network, given) as checkpoint:
        _check(model, checkpoint, weights_only=True)
        ages_alike = _evicts_alike(model, checkpoint)
        source, manifest = Source(model, checkpoint, model.shard.tables, held), checkpoint.manifest
        in_place = [held, *source.links] if held and not source.is_whole else []
        if not all(_evicts_alike(model, link) for link in in_place):
            source = Source(model, checkpoint, model.shard.tables)

        def restore_all() -> None:
            model.resume(manifest.steps, manifest.seed)
            _restore_weights(model, source, ["weight", LAST_USED] if ages_alike else ["weight"])

        change(model, source, restore_all)
    return checkpoint


def change(model: ShardedModel, source: Source, restore: Callable[[], None]) -> None:
    with model.changing("a checkpoint was half loaded"):
        source.everywhere(restore)


def _check_optimizer(dense: DenseModel, source: Source) -> None:
    """`check_fit` has compared the names. The user's own optimizer also has parameter groups."""
    if dense.optimizer and dense.optimizer.is_own:
        try:
            dense.optimizer.check_settings(_optimizer_settings(source))
        except StateError as error:
            raise StateError(f"{error}{WEIGHTS_ONLY}") from None


def _restore_optimizer(dense: DenseModel, source: Source) -> None:
    if dense.optimizer:
        dense.optimizer.restore_state(source.dense(parts.OPTIMIZER))
        if dense.optimizer.is_own:
            dense.optimizer.restore_settings(_optimizer_settings(source))


def _optimizer_settings(source: Source) -> Tensor:
    return source.dense(parts.OWN_OPTIMIZER)["settings"]["value"]


def dense_weights(source: Source) -> Mapping[str, Tensor]:
    return {name: tensors["value"] for name, tensors in source.dense(parts.WEIGHTS).items()}


def _restore_weights(model: ShardedModel, source: Source, wanted: list[str] | None) -> None:
    """The dense weights, and those columns of the tables or else all."""
    model.dense.load_state_dict(dense_weights(source))
    for table in model.shard.tables if source.is_whole else ():
        model.shard.clear(table)
    for table, ids, columns in source.rows():
        kept = {name: x for name, x in columns.items() if wanted is None or name in wanted}
        model.shard.restore(table, ids, kept)


def _evicts_alike(model: ShardedModel, checkpoint: Checkpoint) -> bool:
    """If so, the model's own rule drops the very rows that the saved run had dropped."""
    own = {table.name: table.evict_after for table in model.shard.tables if table.rows is None}
    return own == checkpoint.manifest.evict_after


def _check(model: ShardedModel, checkpoint: Checkpoint, weights_only: bool) -> None:
    folder, manifest = checkpoint.folder, checkpoint.manifest
    together(
        model.network,
        f"cannot load {folder}",
        lambda: check_fit(manifest.model, describe(model), weights_only),
    )
    saved, own = manifest.program, program_of(model)
    if saved is None or own is None:
        return
    if difference := own.first_difference(saved):
        options = ""
        if saved.overrides != own.overrides:
            options = f"; it was saved with {saved.options or 'no --set'}"
        cause = f"{folder} was saved by a program that computes something else"
        warn(f"{cause}: {difference}{options}")
    if changes := list(own.changed_settings(saved)):
        if (others := len(changes) - _NOTED_SETTINGS) > 0:
            changes[_NOTED_SETTINGS:] = [f"{others} more differ"]
        logging.getLogger("nestc").info("since %s was saved: %s", folder, "; ".join(changes))
