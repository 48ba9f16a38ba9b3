"""Where a run of `nestc train` is in its data, and where a later run may take it up."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

from nestc_runtime.data.files import find_files
from nestc_runtime.errors import StateError

_SAMPLED_BYTES = 1 << 16


@dataclass(frozen=True)
class Position:
    """It counts global batches that have had their step, so it suits any number of ranks."""

    data: str  # a fingerprint
    shuffle: bool
    batch_size: int
    epoch: int = 0  # how many are done
    batch: int = 0  # how many of the next one are done
    steps: int = 0  # since this data was begun
    samples: int = 0
    loss: float | None = None  # of the last step

    def resumed(self, saved: object, may_restart: bool, note: Callable[[str], None]) -> Self:
        """From the start of this run's data to the place in it that a checkpoint had reached."""
        if not isinstance(saved, dict) or saved.keys() != {each.name for each in fields(self)}:
            note("the checkpoint has no position in the data, so that is read from its start")
            return self
        earlier = type(self)(**saved)
        if earlier.batch and (change := self._change_since(earlier)):
            if may_restart:
                note(f"{change}, so the data is read from its start")
                return self
            raise StateError(
                f"the checkpoint is {earlier.batch:,} batches into epoch {earlier.epoch + 1}, "
                f"and cannot go on from there, because {change}\n"
                "help: run as before, or add --restart-data to keep the model and begin at row 1"
            )
        if earlier.data != self.data:
            note("this is not the checkpoint's data, so it is read from its start")
            return self
        return replace(earlier, shuffle=self.shuffle, batch_size=self.batch_size)

    def _change_since(self, earlier: Self) -> str | None:
        if earlier.data != self.data:
            return "the data has changed"
        if earlier.shuffle != self.shuffle:
            return f"the run was saved {'with' if earlier.shuffle else 'without'} --shuffle"
        if earlier.batch_size != self.batch_size:
            return f"the run was saved with batch = {earlier.batch_size}, not {self.batch_size}"
        return None


def fingerprint(source: str | None) -> str:
    """Of each file's size and two ends, so that it is quick, and data may be moved or copied."""
    if source is None:
        return "generated"
    digest = hashlib.sha256()
    for path in find_files(source):
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read() + str(size).encode())
    return digest.hexdigest()[:16]
