"""What `nestc train` goes through: epochs of one set of data. See also `new_files`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from nestc_runtime.checkpoints.lineage import Lineage, TrainedFile
from nestc_runtime.checkpoints.manifest import Manifest
from nestc_runtime.data.files import DataPath, find_files
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shared_reader import SharedFileData
from nestc_runtime.data.shares import Batch, Data
from nestc_runtime.errors import StateError, warn
from nestc_runtime.job.identity import content_of, fingerprint, identify
from nestc_runtime.job.position import GENERATED, Position
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Training


@dataclass
class Epoch:
    """One pass over some data, or what is left of it."""

    title: str
    data: Data
    paths: Sequence[DataPath]
    files: Sequence[TrainedFile]  # the same, if the run keeps checkpoints
    lineage: Lineage  # before it
    start: Position
    is_final: bool
    length: int | None = None
    """How many batches `batches` gives. It is known by the time that it gives the last."""

    def read_ahead(self) -> None:
        """A collective, for after each step."""
        if isinstance(self.data, SharedFileData):
            self.data.read_ahead()

    def batches(self) -> Iterator[Batch]:
        """It reads one ahead, so that a save at the last step can say that the epoch is done."""
        source = self.data.batches(self.start.epoch, self.start.batch)
        batch, count = next(source, None), 0
        while batch is not None:
            try:
                following, count = next(source, None), count + 1
            except Exception:  # a fault belongs to the step that would have had that batch
                yield batch
                raise
            if following is None:
                self.length = count
            yield batch
            batch = following


class Course(Protocol):
    """Every method is a collective."""

    fingerprint: str
    """What the ranks must agree on before they begin."""

    def begin(self, saved: Manifest | None) -> Position:
        """Where to take the data up, after that checkpoint."""

    def next_epoch(self, position: Position, lineage: Lineage) -> Epoch | None:
        """What there is to train on now, if anything."""


class Epochs:
    def __init__(self, rank: Rank, task: Training) -> None:
        self._rank, self._task = rank, task
        self._paths = find_files(task.data) if task.data else ()
        self._files: Sequence[TrainedFile] = ()
        self._data: Data
        if task.data:
            self._data = data = training_files(rank, task, task.data)
            self._start = start_of(data, self._paths, rank, task)
        else:
            self._data = GeneratedData(rank.spec, rank.share, task.seed)
            self._start = Position(GENERATED, task.shuffle, rank.spec.batch)
        self.fingerprint = self._start.data

    def begin(self, saved: Manifest | None) -> Position:
        start = self._start
        if self._paths and self._task.checkpoints is not None:
            known = saved.lineage.files if saved else ()
            self._files = identify(self._rank.network, self._paths, known)
            start = replace(start, content=content_of(self._files))
        if saved is None:
            return start
        start = replace(start, origin=saved.steps)
        if earlier := Position.saved_as(saved.position):
            return start.resumed(earlier, self._task.restart_data, self._rank.note)
        self._rank.note(
            "the checkpoint has no position in the data, so that is read from its start"
        )
        return start

    def next_epoch(self, position: Position, lineage: Lineage) -> Epoch | None:
        number, epochs = position.epoch + 1, self._task.epochs
        if number > epochs:
            return None
        title, is_final = f"epoch {number}/{epochs}", number == epochs
        return Epoch(title, self._data, self._paths, self._files, lineage, position, is_final)


def training_files(rank: Rank, task: Training, sources: Sequence[str | DataPath]) -> FileData:
    return rank.training_files(task, sources, task.seed if task.shuffle else None)


def start_of(data: FileData, paths: Sequence[DataPath], rank: Rank, task: Training) -> Position:
    window = data.window_rows if task.shuffle else None
    return Position(fingerprint(paths), task.shuffle, rank.spec.batch, window=window)


def refuse_generated_data(folder: Path, saved: Manifest, task: Training) -> None:
    """Called when there is no --data. Made-up samples would only harm a real model."""
    position = Position.saved_as(saved.position)
    if saved.lineage.files or (position and position.data != GENERATED):
        trained = "was trained on files"
    elif position or not saved.steps:
        return
    else:
        trained = "was trained in a loop of your own"
        if task.eval is None:
            warn(f"{folder} {trained}, and now trains on generated data, since there is no --data")
            return
    raise StateError(
        f"{folder} {trained}, and with no --data it would now train on generated data\n"
        "help: give --data to train it further, or use `nestc eval` for its metrics"
    )
