"""Each rank writes its own rows beside the checkpoint before; then rank 0 replaces the manifest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.fit import describe
from nestc_runtime.checkpoints.manifest import Manifest, Part, read_manifest, write_manifest
from nestc_runtime.checkpoints.parts import OPTIMIZER, WEIGHTS, PartWriter, check_size
from nestc_runtime.distributed.agreement import require_same, run_on_rank0, together
from nestc_runtime.errors import StateError
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.model.sharded import ShardedModel


def save(model: ShardedModel, folder: Path, position: object) -> None:
    network, failing = model.network, f"cannot save {folder}"
    require_same(network, {"step count when it saves": model.steps})
    generation = run_on_rank0(network, failing, lambda: _begin(folder, position))
    try:
        written = together(network, failing, lambda: _write(model, folder, generation))
        parts = [Part(**part) for own in written for part in own]
        run_on_rank0(network, failing, lambda: _commit(model, folder, position, parts))
    except StateError:
        if network.rank == 0:
            _tidy(folder)
        raise


def _begin(folder: Path, position: object) -> str:
    try:
        json.dumps(position)
    except (TypeError, ValueError) as error:
        raise StateError(f"`position` must fit in JSON: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / files.MANIFEST).exists():
        try:
            read_manifest(folder)
        except StateError as error:
            raise StateError(f"{error}; remove it, or save to another folder") from error
    _tidy(folder)
    return files.new_generation(folder)


def _write(model: ShardedModel, folder: Path, generation: str) -> list[object]:
    rank = model.network.rank
    if not (folder / generation).is_dir():
        raise StateError("all ranks must save to one folder, on a file system that they share")
    parts = _write_dense(model.dense, folder, generation) if rank == 0 else []
    writer = PartWriter(folder, f"{generation}/rank-{rank}")
    for table in model.shard.tables:
        for ids, columns in model.shard.dump(table):
            writer.add_rows(table.name, ids, columns)
    parts += writer.finish()
    files.flush_folder(folder / generation)
    return list(map(asdict, parts))


def _write_dense(dense: DenseModel, folder: Path, generation: str) -> list[Part]:
    writer = PartWriter(folder, f"{generation}/dense")
    for name, value in dense.state_dict().items():
        writer.add(WEIGHTS, name, {"value": value})
    for name, tensors in dense.optimizer_state().items():
        writer.add(OPTIMIZER, name, tensors)
    return writer.finish()


def _commit(model: ShardedModel, folder: Path, position: object, parts: Sequence[Part]) -> None:
    for part in parts:
        check_size(folder, part)
    manifest = Manifest(model.spec.name, model.steps, model.seed, position, describe(model), parts)
    files.flush_folder(folder)
    write_manifest(folder, manifest)
    files.flush_folder(folder.parent)
    _tidy(folder)


def _tidy(folder: Path) -> None:
    """Removes the parts of earlier or failed saves: those that the manifest does not name."""
    with suppress(OSError, StateError):
        saved = (folder / files.MANIFEST).exists()
        files.remove_parts(folder, but=read_manifest(folder).generation if saved else None)
