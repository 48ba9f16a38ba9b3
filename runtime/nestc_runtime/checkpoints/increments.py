"""Decides whether a save may be an increment, which holds only the rows that have changed."""

import os
from contextlib import ExitStack
from pathlib import Path

from nestc_runtime.checkpoints.manifest import Base
from nestc_runtime.checkpoints.reading import reading
from nestc_runtime.errors import StateError, warn
from nestc_runtime.model.sharded import ShardedModel

LONGEST_CHAIN = 100  # increments, since each save and load reads all their manifests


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
