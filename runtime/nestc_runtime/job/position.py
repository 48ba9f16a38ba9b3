"""Where a run of `nestc train` is in its data, and where a later run may take it up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Self

from nestc_runtime.errors import StateError

GENERATED = "generated"
"""The fingerprint of generated data."""


@dataclass(frozen=True)
class Position:
    """It counts global batches that have had their step, so it suits any number of ranks.

    nestc 0.1.0 saved the fields up to `loss`.
    """

    data: str  # a fingerprint of the files' sizes and ends
    shuffle: bool
    batch_size: int
    epoch: int = 0  # how many are done
    batch: int = 0  # how many of the next one are done
    steps: int = 0  # since this data was begun
    samples: int = 0
    loss: float | None = None  # of the last step
    content: str | None = None  # a digest of every byte of the files
    window: int | None = None  # how many rows are shuffled among themselves
    new_only: bool = False  # then `data` is one file, and `steps` counts those before it too
    has_backlog: bool = False  # and other files were waiting when that one was begun
    origin: int | None = None  # the steps of the checkpoint from which this data was begun
    history: Sequence[Mapping[str, Any]] = ()  # the evaluations since then
    stopped_early: bool = False

    @classmethod
    def saved_as(cls, saved: object) -> Self | None:
        """A checkpoint's position, if `nestc train` wrote it."""
        known = {each.name: each.default is MISSING for each in fields(cls)}
        required = {name for name, is_required in known.items() if is_required}
        if not isinstance(saved, dict) or not required <= saved.keys():
            return None
        return cls(**{name: saved[name] for name in known if name in saved})

    @property
    def is_midway(self) -> bool:
        """Whether an epoch has been begun, and is still meant to be finished."""
        return bool(self.batch) and not self.stopped_early

    def resumed(self, earlier: Self, may_restart: bool, note: Callable[[str], None]) -> Self:
        """From the start of this run's data to the place in it that a checkpoint had reached."""
        if earlier.batch and (change := self._change_since(earlier)):
            if may_restart or earlier.stopped_early:
                note(f"{change}, so the data is read from its start")
                return self
            raise earlier.refusal(change)
        if not self.has_data_of(earlier):
            note("this is not the checkpoint's data, so it is read from its start")
            return self
        reading = ("shuffle", "batch_size", "content", "window", "new_only")
        return replace(earlier, stopped_early=False, **{key: vars(self)[key] for key in reading})

    def refusal(self, change: str) -> StateError:
        return StateError(
            f"the checkpoint is {self.batch:,} batches into epoch {self.epoch + 1}, "
            f"and cannot go on from there, because {change}\n"
            "help: run as before, or add --restart-data to keep the model and begin at row 1"
        )

    def has_data_of(self, earlier: Self) -> bool:
        return earlier.data == self.data and earlier.content in (None, self.content)

    def _change_since(self, earlier: Self) -> str | None:
        if not self.has_data_of(earlier):
            return "the data has changed"
        if earlier.shuffle != self.shuffle:
            return f"the run was saved {'with' if earlier.shuffle else 'without'} --shuffle"
        if earlier.batch_size != self.batch_size:
            return f"the run was saved with batch = {earlier.batch_size}, not {self.batch_size}"
        if earlier.window not in (None, self.window):
            return "the inputs or their sizes have changed, and with them the order of --shuffle"
        return None
