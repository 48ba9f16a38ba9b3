"""Each rank writes its own rows beside the checkpoint before; then rank 0 replaces the manifest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from nestc_runtime.agreement import led, require_same, together
from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.fit import describe
from nestc_runtime.checkpoints.manifest import Manifest, Part, read_manifest, write_manifest
from nestc_runtime.checkpoints.parts import OPTIMIZER, WEIGHTS, PartWriter, check_size
from nestc_runtime.dense.model import DenseModel
from nestc_runtime.errors import StateError
from nestc_runtime.pipeline import Pipeline


def save(pipeline: Pipeline, folder: Path, position: object) -> None:
    network, failing = pipeline.network, f"cannot save {folder}"
    require_same(network, {"step count when it saves": pipeline.steps})
    generation = led(network, failing, lambda: _begin(folder, position))
    try:
        written = together(network, failing, lambda: _write(pipeline, folder, generation))
        parts = [Part(**part) for own in written for part in own]
        led(network, failing, lambda: _commit(pipeline, folder, position, parts))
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


def _write(pipeline: Pipeline, folder: Path, generation: str) -> list[object]:
    rank = pipeline.network.rank
    if not (folder / generation).is_dir():
        raise StateError("all ranks must save to one folder, on a file system that they share")
    parts = _write_dense(pipeline.model, folder, generation) if rank == 0 else []
    writer = PartWriter(folder, f"{generation}/rank-{rank}")
    for table in pipeline.shard.tables:
        for ids, columns in pipeline.shard.dump(table):
            writer.add_rows(table.name, ids, columns)
    parts += writer.finish()
    files.flush_folder(folder / generation)
    return list(map(asdict, parts))


def _write_dense(model: DenseModel, folder: Path, generation: str) -> list[Part]:
    writer = PartWriter(folder, f"{generation}/dense")
    for key, value in model.graph.state_dict().items():
        writer.add(WEIGHTS, model.public_name(key), {"value": value})
    for key, parameter in model.graph.named_parameters():
        kept = model.optimizer.state.get(parameter, {}) if model.optimizer else {}
        tensors = {name: value for name, value in kept.items() if isinstance(value, Tensor)}
        writer.add(OPTIMIZER, model.public_name(key), tensors)
    return writer.finish()


def _commit(pipeline: Pipeline, folder: Path, position: object, parts: Sequence[Part]) -> None:
    for part in parts:
        check_size(folder, part)
    name, model = pipeline.package.spec.name, describe(pipeline)
    files.flush_folder(folder)
    write_manifest(folder, Manifest(name, pipeline.steps, pipeline.seed, position, model, parts))
    files.flush_folder(folder.parent)
    _tidy(folder)


def _tidy(folder: Path) -> None:
    """Removes the parts of earlier or failed saves: those that the manifest does not name."""
    with suppress(OSError, StateError):
        saved = (folder / files.MANIFEST).exists()
        files.remove_parts(folder, but=read_manifest(folder).generation if saved else None)
