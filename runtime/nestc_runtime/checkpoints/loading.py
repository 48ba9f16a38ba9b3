"""The ranks share out the checking of a checkpoint; only then does each take the rows it holds."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.fit import check_fit, describe
from nestc_runtime.checkpoints.manifest import Manifest, read_manifest
from nestc_runtime.checkpoints.series import find_checkpoint
from nestc_runtime.distributed.agreement import require_same, together
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.model.sharded import ShardedModel


def load(model: ShardedModel, given: Path, weights_only: bool) -> object:
    """Returns the position in the data that was saved."""
    network = model.network
    found = together(network, f"cannot load {given}", lambda: str(find_checkpoint(given)))
    folder = Path(found[network.rank])
    failing = f"cannot load {folder}"
    together(network, failing, lambda: _check(model, folder, weights_only))
    manifest = read_manifest(folder)
    require_same(network, {"step count in the checkpoint that it loads": manifest.steps})
    with model.changing("a checkpoint was half loaded"):
        together(network, failing, lambda: _restore(model, folder, manifest, weights_only))
    return manifest.position


def saved_rows(folder: Path, manifest: Manifest) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """A table's name, some of its ids, and their columns."""
    for part in manifest.parts:
        if part.rows:
            for table, columns in parts.read_part(folder, part, parts.TABLES).items():
                yield table, columns.pop(parts.IDS), columns


def _check(model: ShardedModel, folder: Path, weights_only: bool) -> None:
    manifest, network = read_manifest(folder), model.network
    check_fit(manifest.model, describe(model), weights_only)
    for part in manifest.parts:
        parts.check_size(folder, part)
    for part in manifest.parts[network.rank :: network.size]:
        parts.check_content(folder, part)


def _restore(model: ShardedModel, folder: Path, manifest: Manifest, weights_only: bool) -> None:
    if not weights_only:
        model.resume(manifest.steps, manifest.seed)
        _restore_optimizer(model.dense, _dense(folder, manifest, parts.OPTIMIZER))
    _restore_weights(model.dense, _dense(folder, manifest, parts.WEIGHTS))
    tables = {table.name: table for table in model.shard.tables}
    for table in tables.values():
        model.shard.clear(table)
    for name, ids, columns in saved_rows(folder, manifest):
        wanted = {"weight": columns["weight"]} if weights_only else columns
        model.shard.restore(tables[name], ids, wanted)


def _dense(folder: Path, manifest: Manifest, kind: str) -> parts.Sections:
    read = (parts.read_part(folder, part, kind) for part in manifest.parts if not part.rows)
    return {owner: tensors for sections in read for owner, tensors in sections.items()}


def _restore_weights(dense: DenseModel, saved: parts.Sections) -> None:
    with torch.no_grad():
        for name, value in dense.state_dict().items():
            value.copy_(saved[name]["value"])


def _restore_optimizer(dense: DenseModel, saved: parts.Sections) -> None:
    if dense.optimizer is None:
        return
    names = {value: name for name, value in dense.named_parameters().items()}
    state = {
        place: {name: tensor.clone() for name, tensor in saved[names[parameter]].items()}
        for place, parameter in enumerate(dense.parameters)
        if names[parameter] in saved
    }
    dense.optimizer.load_state_dict(dense.optimizer.state_dict() | {"state": state})
