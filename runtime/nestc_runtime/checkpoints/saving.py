"""Each rank writes its own rows beside the checkpoint before; then rank 0 replaces the manifest."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.fit import describe, program_of
from nestc_runtime.checkpoints.lineage import Lineage
from nestc_runtime.checkpoints.manifest import Base, Manifest, Part, read_manifest, write_manifest
from nestc_runtime.checkpoints.parts import COUNTERS, OPTIMIZER, OWN_OPTIMIZER, WEIGHTS, PartWriter
from nestc_runtime.checkpoints.reading import reading
from nestc_runtime.checkpoints.series import PARTIAL, Series, is_step_folder, is_step_name
from nestc_runtime.distributed.agreement import require_same, run_on_rank0, together
from nestc_runtime.errors import StateError, warn
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.model.sharded import ShardedModel

LONGEST_CHAIN = 100  # increments, since each save and load reads all their manifests


def save(
    model: ShardedModel, folder: Path, position: object, lineage: Lineage, base: Path | None = None
) -> None:
    """A collective. With a `base`, it writes an increment to that checkpoint where it can."""
    network, failing = model.network, f"cannot save {folder}"
    require_same(network, {"step count when it saves": model.steps})
    with ExitStack() as held:  # rank 0 holds the lock, and tidies up however the save ends
        is_new_step, generation = run_on_rank0(
            network, failing, lambda: _begin(folder, position, model.steps, held)
        )
        draft = folder.with_suffix(PARTIAL) if is_new_step else folder
        adds_to = _agreed_base(model, base, folder, held) if base else None
        written = together(network, failing, lambda: _write(model, draft, generation, adds_to))

        def commit() -> str:
            parts = [Part(**part) for own in written for part in own]
            return _commit(_manifest(model, position, lineage, parts, adds_to), draft, folder)

        begin_changes(model, folder, run_on_rank0(network, failing, commit))


def _agreed_base(model: ShardedModel, given: Path, folder: Path, held: ExitStack) -> Base | None:
    def choose() -> object:
        base = choose_base(model, given, folder, held)
        return base and asdict(base)

    chosen = run_on_rank0(model.network, f"cannot save {folder}", choose)
    return Base(**chosen) if chosen else None


def _begin(folder: Path, position: object, steps: int, held: ExitStack) -> tuple[bool, str]:
    """Returns whether the folder is to be a new step of a run, and where in it the parts go."""
    try:
        json.dumps(position)
    except (TypeError, ValueError) as error:
        raise StateError(f"`position` must fit in JSON: {error}") from error
    series = Series(folder.parent if is_step_name(folder.name) else folder)
    held.enter_context(series.writing())
    if (folder / files.MANIFEST).exists():
        if is_step_folder(folder.resolve()):
            raise StateError("a step folder never changes; save to another folder")
        try:
            read_manifest(folder)
        except StateError as error:
            raise StateError(f"{error}; remove it, or save to another folder") from error
    if later := [path for path, n in Series(folder).step_folders().items() if n > steps]:
        warn(f"loading {folder} will give {later[-1]}, which has more steps than this save")
    if is_new_step := series.folder != folder and not folder.exists():
        series.remove_partial()
        held.callback(series.remove_partial)
        (folder := folder.with_suffix(PARTIAL)).mkdir(exist_ok=True)
    _tidy(folder)
    held.callback(_tidy, folder)
    return is_new_step, files.new_generation(folder)


def _write(model: ShardedModel, folder: Path, generation: str, base: Base | None) -> list[object]:
    rank = model.network.rank
    if not (folder / generation).is_dir():
        raise StateError("all ranks must save to one folder, on a file system that they share")
    parts = _write_dense(model.dense, folder, generation) if rank == 0 else []
    writer = PartWriter(folder, f"{generation}/rank-{rank}")
    with model.device.blocking():
        since = model.shard.changes.since(base.sha256) if base else None
    for table in model.shard.tables:
        for ids, columns in model.shard.dump(table, since):
            writer.add_rows(table.name, ids, columns)
    parts += writer.finish()
    counters = PartWriter(folder, f"{generation}/counters-{rank}")
    for name, columns in model.shard.dump_counters():  # all of them, in an increment too
        counters.add(COUNTERS, name, columns)
    parts += counters.finish()
    files.flush_folder(folder / generation)
    return list(map(asdict, parts))


def _write_dense(dense: DenseModel, folder: Path, generation: str) -> list[Part]:
    writer = PartWriter(folder, f"{generation}/dense")
    for name, value in dense.state_dict().items():
        writer.add(WEIGHTS, name, {"value": value})
    if (optimizer := dense.optimizer) is not None:
        for name, tensors in optimizer.saved_state().items():
            writer.add(OPTIMIZER, name, tensors)
        if optimizer.is_own:
            writer.add(OWN_OPTIMIZER, "settings", {"value": optimizer.saved_settings()})
    return writer.finish()


def _manifest(
    model: ShardedModel,
    position: object,
    lineage: Lineage,
    parts: Sequence[Part],
    base: Base | None,
) -> Manifest:
    return Manifest(
        pipeline=model.spec.name,
        steps=model.steps,
        seed=model.seed,
        position=position,
        model=describe(model),
        parts=parts,
        ranks=model.network.size,
        lineage=lineage,
        program=program_of(model),
        evict_after={t.name: t.evict_after for t in model.shard.tables if t.rows is None},
        base=base,
    )


def _commit(manifest: Manifest, draft: Path, folder: Path) -> str:
    for part in manifest.parts:
        part.check_size(draft)
    files.flush_folder(draft)
    sha256 = write_manifest(draft, manifest).sha256
    if draft != folder:
        draft.rename(folder)
    files.flush_folder(folder.parent)
    return sha256


def _tidy(folder: Path) -> None:
    """Removes the parts of earlier or failed saves: those that the manifest does not name."""
    with suppress(OSError, StateError):
        saved = (folder / files.MANIFEST).exists()
        files.remove_parts(folder, but=read_manifest(folder).generation if saved else None)


def begin_changes(model: ShardedModel, folder: Path, sha256: str) -> None:
    """The model is now that checkpoint, so a later save may add to it."""
    with model.device.blocking():
        model.shard.changes.begin(folder.resolve(), sha256, model.steps)


def choose_base(model: ShardedModel, given: Path, folder: Path, held: ExitStack) -> Base | None:
    """What a save in `folder` is to add to. If it cannot, a whole save loses nothing."""
    try:
        base = held.enter_context(reading(given))
        base.check_sizes()
        whole, *increments = chain = base.chain()
        if not model.shard.changes.knows(base.manifest.sha256):
            raise StateError("this trainer has not lately saved or loaded it, or its rows were set")
        if folder.resolve() in (link.folder.resolve() for link in chain):
            raise StateError("the save replaces what it would add to")
    except StateError as error:
        warn(f"{folder} is saved whole, and not as an increment to {given}: {error}")
        return None
    outweighs = sum(link.manifest.bytes for link in increments) >= whole.manifest.bytes
    if outweighs or len(increments) >= LONGEST_CHAIN:
        return None
    return Base(os.path.relpath(base.folder.resolve(), folder.resolve()), base.manifest.sha256)
