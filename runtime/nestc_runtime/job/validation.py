"""Evaluation in the course of `nestc train`: the best checkpoint so far, and when to stop early."""

import filecmp
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from nestc_runtime.checkpoints.fit import program_of
from nestc_runtime.checkpoints.lineage import Lineage
from nestc_runtime.checkpoints.reading import Scores
from nestc_runtime.data.files import DataPath, find_files
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Data
from nestc_runtime.errors import warn
from nestc_runtime.job.identity import checksum, content_of, fingerprint, identify
from nestc_runtime.job.position import GENERATED, Position
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.saver import Saver
from nestc_runtime.job.tasks import Training
from nestc_runtime.training.trainer import Trainer

HISTORY = 1000  # evaluations that a checkpoint carries, since a run that follows has no end


class HeldOut:
    """The data for the metrics, if the program has any and there is such data."""

    def __init__(self, rank: Rank, task: Training) -> None:
        spec, share = rank.spec, rank.share
        self.paths = find_files(task.eval) if task.eval and spec.metrics else ()
        self.fingerprint = fingerprint(self.paths)
        self._by_size: dict[int, list[DataPath]] = {}
        for path in self.paths if rank.leads else ():
            if size := path.stat().st_size:
                self._by_size.setdefault(size, []).append(path)
        self.data: Data | None = None
        if task.eval and self.paths:
            self.data = rank.files(task, task.eval, spec.evaluate)
        elif spec.metrics and not task.data:
            self.data = GeneratedData(spec, share, task.seed, held_out=True)

    def warn_of_overlap(self, training: Iterable[DataPath]) -> None:
        """Only files of one size are compared."""
        for trained in training if self._by_size else ():
            for path in self._by_size.get(trained.stat().st_size, ()):
                if _have_same_bytes(path, trained):
                    _warn_of_training_on(path, trained.resolve())

    def warn_of_earlier_overlap(self, lineage: Lineage) -> None:
        checksum_once = functools.cache(checksum)
        for trained in lineage.files:
            for path in self._by_size.get(trained.bytes, ()):
                if checksum_once(path) == trained.sha256:
                    _warn_of_training_on(path, trained.path)


def _have_same_bytes(first: DataPath, second: DataPath) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    return fingerprint([first]) == fingerprint([second]) and checksum(first) == checksum(second)


def _warn_of_training_on(held_out: DataPath, trained: DataPath | str) -> None:
    also = "" if str(held_out.resolve()) == str(trained) else f", as {trained}"
    warn(f"the --eval file {held_out} is also trained on{also}, so the metrics are too good")


class Validator:
    """Every method is a collective."""

    def __init__(
        self, rank: Rank, trainer: Trainer, task: Training, held_out: HeldOut, saver: Saver | None
    ) -> None:
        self._rank, self._trainer, self._task = rank, trainer, task
        self._held_out, self._saver = held_out, saver
        self._digest: str | None = None
        self._last: tuple[int, Scores] | None = None
        self.best: tuple[int, Scores] | None = None
        """The steps and the scores of the checkpoint `best`."""

    def recall_best(self, position: Position) -> Position:
        """Scores of other data cannot be compared. So the best is scored again if that changed."""
        if not (self._task.keep_best and self._saver):
            return position
        self._digest = self._what_is_measured()
        if not (found := self._saver.best()):
            return position
        steps, scores = found
        if scores is None or scores.digest != self._digest:
            self._rank.note(f"scoring the best checkpoint, of step {steps:,}, on this --eval")
            position = replace(position, history=()) if scores else position
            scores = self._saver.score_best_again(position, self._measure)
        self.best = steps, scores
        return position

    def scores(self) -> Scores | None:
        """Those of this step, if it has been evaluated."""
        return self._last[1] if self._last and self._last[0] == self._trainer.steps else None

    def evaluate(self, position: Position) -> Position:
        """Adds this step to the history, and keeps it if it is the best."""
        steps, scores = self._last = self._trainer.steps, self._measure()
        earlier = [entry for entry in position.history if entry["step"] != steps][1 - HISTORY :]
        entry = {"step": steps, "loss": position.loss, "metrics": scores.metrics}
        position = replace(position, history=[*earlier, entry])
        to_beat = self._merit(self.best[1].metrics) if self.best else -math.inf
        if self._task.keep_best and self._saver and self._merit(scores.metrics) > to_beat:
            self._saver.save_best(position, scores)
            self.best = steps, scores
        return replace(position, stopped_early=self.is_out_of_patience(position))

    def is_out_of_patience(self, position: Position) -> bool:
        since = self.best[0] if self.best else -1
        worse = sum(entry["step"] > since for entry in position.history)
        return self._task.patience is not None and worse >= self._task.patience

    def _measure(self) -> Scores:
        assert self._held_out.data is not None
        metrics = self._trainer.evaluate(self._held_out.data.batches())
        return Scores(metrics, [str(path.resolve()) for path in self._held_out.paths], self._digest)

    def _merit(self, metrics: Mapping[str, float]) -> float:
        """Higher is better, and a metric that is not a number is never the best."""
        value = metrics.get(self._task.keep_best or "", math.nan)
        merit = {"max": value, "min": -value, "one": -abs(value - 1)}[self._task.best_is]
        return -math.inf if math.isnan(merit) else merit

    def _what_is_measured(self) -> str:
        paths, program = self._held_out.paths, program_of(self._trainer.model)
        data = content_of(identify(self._rank.network, paths)) if paths else GENERATED
        metric = program and program.settings.get(f"metric {self._task.keep_best}")
        return hashlib.sha256(json.dumps([data, self._task.keep_best, metric]).encode()).hexdigest()
