"""The checkpoints of one run of `nestc train`: taking up the newest, and when to write more."""

import fcntl
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nestc_runtime.checkpoints.manifest import read_manifest
from nestc_runtime.checkpoints.series import Series
from nestc_runtime.distributed.agreement import run_on_rank0
from nestc_runtime.errors import StateError
from nestc_runtime.job.folder import Stopped
from nestc_runtime.job.position import Position
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import SAVE_SECONDS, Training
from nestc_runtime.job.votes import Votes
from nestc_runtime.training.trainer import Trainer

LOCK_SECONDS = 2.0  # the ranks of a command that was just killed take a moment to follow it


class Saver:
    """Every method is a collective."""

    def __init__(self, rank: Rank, trainer: Trainer, task: Training, folder: Path) -> None:
        self._rank, self._trainer, self._task = rank, trainer, task
        self._series = Series(folder)
        self._votes = Votes(rank.network)
        self._by_default = task.save_steps is None and task.save_seconds is None
        self._seconds = SAVE_SECONDS if self._by_default else task.save_seconds or math.inf
        self._saved_at = time.monotonic()

    @contextmanager
    def resumed(self, start: Position) -> Iterator[Position]:
        """Holds the folder. Inside, SIGTERM and SIGINT only ask for a save and a stop."""
        with ExitStack() as stack:
            newest = self._lead("use", lambda: self._open(stack))
            position = self._resume(Path(newest), start) if newest else start
            self._saved_at = time.monotonic()
            with self._votes.hearing(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                yield position
            self._stop_if(self._votes.signal)

    def after_step(self, position: Callable[[], Position]) -> None:
        verdict = self._votes.after_step(time.monotonic() - self._saved_at >= self._seconds)
        period = self._task.save_steps
        if verdict.save or verdict.stop or (period and self._trainer.steps % period == 0):
            self._save(position())
        self._stop_if(verdict.stop)

    def after_epoch(self, position: Position) -> None:
        if self._by_default or position.epoch == self._task.epochs:
            self._save(position)

    def _open(self, stack: ExitStack) -> str | None:
        folder = self._series.folder
        if folder.exists() and not folder.is_dir():
            raise StateError("it is not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        _lock(stack.enter_context((folder / ".lock").open("ab")).fileno())
        self._series.remove_partial()
        newest = self._series.newest()
        return str(newest) if newest else None

    def _resume(self, folder: Path, start: Position) -> Position:
        try:
            saved = self._trainer.load(folder)
        except StateError as error:
            advice = "help: name another --checkpoint folder, or move this one away"
            raise StateError(f"{error}\n{advice}") from error
        if (seed := read_manifest(folder).seed) != self._task.seed:
            raise StateError(f"{folder} was saved with --seed {seed}, not {self._task.seed}")
        position = start.resumed(saved, self._task.restart_data, self._rank.note)
        self._rank.note(f"resuming from {folder}")
        return position

    def _save(self, position: Position) -> None:
        draft = Path(self._lead("use", lambda: str(self._series.draft(self._trainer.steps))))
        self._trainer.save(draft, asdict(position))
        self._lead("save in", lambda: self._series.publish(draft, self._task.keep))
        self._saved_at = time.monotonic()

    def _stop_if(self, heard: signal.Signals | None) -> None:
        if heard:
            saved = f"the run is saved in {self._series.folder} at step {self._trainer.steps:,}"
            raise Stopped(f"stopped by {heard.name}; {saved}")

    def _lead(self, verb: str, work: Callable[[], object]) -> Any:
        return run_on_rank0(self._rank.network, f"cannot {verb} {self._series.folder}", work)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise StateError("another `nestc train` is saving there") from None
            time.sleep(0.05)
        except OSError:
            return None  # some network file systems have no locks
