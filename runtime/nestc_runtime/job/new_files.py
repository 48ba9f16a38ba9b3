"""`--new-only` and `--follow`: each file is trained on once, as an epoch of its own."""

import os
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from nestc_runtime.checkpoints.lineage import Lineage, TrainedFile
from nestc_runtime.checkpoints.manifest import Manifest
from nestc_runtime.data.files import DataPath, data_path, find_files
from nestc_runtime.errors import DataError, NoDataError, warn
from nestc_runtime.job.course import Epoch, start_of, training_files
from nestc_runtime.job.identity import content_of, identify, running_fingerprints, stamp_of
from nestc_runtime.job.position import GENERATED, Position
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Training

_UNFINISHED = (".temp", ".part", ".partial")
"""Endings of files yet to be renamed into place, besides those that no command reads."""


class NewFiles:
    """A `Course`. Rank 0 lists the files, so that all ranks go by one look at the folder."""

    fingerprint = "that rank 0 finds"

    def __init__(self, rank: Rank, task: Training) -> None:
        self._rank, self._task = rank, task
        self._waiting: deque[tuple[DataPath, TrainedFile]] = deque()
        self._files: Sequence[TrainedFile] = ()  # those of the last look
        self._stamps: dict[str, str | None] | None = None  # the same, on rank 0
        self._passed: list[TrainedFile] = []  # trained on, though the lineage does not say so
        self._empty: set[tuple[str, str]] = set()
        self._renewed: dict[tuple[str, str], TrainedFile] = {}  # entries with new paths or stamps

    def begin(self, saved: Manifest | None) -> Position:
        task = self._task
        start = Position("", task.shuffle, self._rank.spec.batch, new_only=True)
        earlier = Position.saved_as(saved.position) if saved else None
        lineage = saved.lineage if saved else Lineage()
        paths = self._look(lineage) or []
        if earlier and earlier.data != GENERATED and not lineage.files and not earlier.is_midway:
            self._recognize_unlisted(paths, earlier)
        self._choose(paths, lineage)
        if saved and earlier and earlier.is_midway and not task.restart_data:
            self._put_first(earlier, lineage)
            return earlier
        if earlier and earlier.new_only:
            start = replace(start, steps=earlier.steps, samples=earlier.samples, loss=earlier.loss)
        if not (self._waiting or task.follow):
            self._rank.note("there is no file that the run has not trained on")
        if earlier and earlier.has_backlog:  # this command finishes another's work
            return replace(start, origin=earlier.origin, history=earlier.history)
        return replace(start, origin=saved.steps if saved else None)

    def next_epoch(self, position: Position, lineage: Lineage) -> Epoch | None:
        if self._task.follow and not self._waiting and (paths := self._look(lineage)):
            self._choose(paths, lineage)
        while self._waiting:
            path, file = self._waiting.popleft()
            try:
                data = training_files(self._rank, self._task, [path])
            except NoDataError:
                self._rank.note(f"{path} has no rows")
                self._empty.add((file.path, file.sha256))
                continue
            fresh = start_of(data, [path], self._rank, self._task)
            fresh = replace(fresh, content=content_of([file]), new_only=True)
            fresh = replace(fresh, has_backlog=bool(self._waiting))
            if position.is_midway:
                start = fresh.resumed(position, False, self._rank.note)
            else:
                carried = ("steps", "samples", "loss", "origin", "history")
                start = replace(fresh, **{key: vars(position)[key] for key in carried})
            renewed = (self._renewed.get((each.path, each.sha256), each) for each in lineage.files)
            lineage = replace(lineage, files=tuple(renewed)).with_files(self._passed, finished=True)
            return Epoch(str(path), data, [path], [file], lineage, start, not self._waiting)
        return None

    def _look(self, lineage: Lineage) -> list[DataPath] | None:
        """The files that are there now, unless they are as they were at the last look."""
        names = self._rank.on_rank0("", self._changed_listing)
        if names is None:
            return None
        paths = list(map(data_path, names))
        self._files = identify(self._rank.network, paths, [*lineage.files, *self._files])
        return paths

    def _changed_listing(self) -> list[str] | None:
        try:
            stamps = self._listing()
        except (DataError, OSError):  # a file may have been renamed or removed at that moment
            stamps = self._listing()
        if stamps == self._stamps and None not in stamps.values():
            return None
        self._stamps = stamps
        return list(stamps)

    def _listing(self) -> dict[str, str | None]:
        paths = find_files(self._task.data or (), may_be_empty=self._task.follow)
        return {
            os.fspath(path): stamp_of(path) for path in paths if not path.name.endswith(_UNFINISHED)
        }

    def _choose(self, paths: Sequence[DataPath], lineage: Lineage) -> None:
        """Queues the files that have not been trained on, under this name or an earlier one."""
        listed = {file.path for file in self._files}
        by_path, by_content = defaultdict(set), defaultdict(list)
        for file in [*(each for each in lineage.files if each.finished), *self._passed]:
            by_path[file.path].add(file.sha256)
            by_content[file.sha256].append(file.path)
        for path, file in zip(paths, self._files, strict=True):
            if (file.path, file.sha256) in self._empty:
                continue
            if file.path in by_path:
                if file.sha256 not in by_path[file.path]:
                    raise DataError(
                        f"{path} has changed since the run trained on it\n"
                        "help: put it back as it was, and give new rows a file of their own; "
                        "or use --resume-from to go back to a step before it"
                    )
                self._renewed[file.path, file.sha256] = replace(file, finished=True)
                continue
            twins = by_content[file.sha256]
            if moved_from := next((name for name in twins if name not in listed), None):
                listed.add(moved_from)
                self._renewed[moved_from, file.sha256] = replace(file, finished=True)
                continue
            if twins and file.bytes:
                warn(f"{path} holds the same bytes as {twins[0]}, so those rows are trained twice")
            twins.append(file.path)
            self._waiting.append((path, file))

    def _put_first(self, earlier: Position, lineage: Lineage) -> None:
        """The file that the checkpoint is in the middle of."""
        for entry in self._waiting:
            if content_of([entry[1]]) == earlier.content:
                self._waiting.remove(entry)
                self._waiting.appendleft(entry)
                return
        if earlier.new_only:
            begun = (file.path for file in lineage.files if content_of([file]) == earlier.content)
            raise earlier.refusal(f"{next(begun, 'its file')} has changed or is gone")
        raise earlier.refusal("the run was saved without --new-only")

    def _recognize_unlisted(self, paths: Sequence[DataPath], earlier: Position) -> None:
        """A checkpoint of nestc 0.1.0 has only a fingerprint of its last data."""
        for count, found in enumerate(running_fingerprints(paths), 1):
            if found == earlier.data:
                self._passed += self._files[:count]
                return
        warn("the checkpoint does not list the files that it was trained on, so all are new")
