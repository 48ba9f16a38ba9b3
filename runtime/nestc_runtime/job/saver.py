"""The folder of one run of `nestc train`: taking up its newest checkpoint, and writing more."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nestc_runtime.checkpoints import loading
from nestc_runtime.checkpoints.files import MANIFEST
from nestc_runtime.checkpoints.reading import Checkpoint, Scores
from nestc_runtime.checkpoints.series import BEST, Series
from nestc_runtime.checkpoints.upkeep import prune, roll_back
from nestc_runtime.errors import StateError
from nestc_runtime.job.position import Position
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Training
from nestc_runtime.training.trainer import Trainer


class Saver:
    """Every method is a collective."""

    def __init__(self, rank: Rank, trainer: Trainer, task: Training, folder: Path) -> None:
        self.folder = folder
        self._rank, self._trainer, self._task = rank, trainer, task
        self._series, self._best = Series(folder), folder / BEST
        self._newest: Path | None = None
        self._newest_steps: int | None = None
        self._wrote_newest = False

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside, this run is the folder's one writer, and any rollback has been applied."""
        self._trainer.model.dense.state_dict()  # a state that cannot be saved is refused now
        with ExitStack() as stack:

            def take() -> str | None:
                stack.enter_context(self._series.writing())
                self._series.remove_partial()
                return roll_back(self._series, self._task.resume_from)

            if rolled_back := self._on_rank0("use", take):
                self._rank.note(rolled_back)
            yield

    def resume(self) -> Checkpoint | None:
        """Loads the newest checkpoint, if there is one."""
        if not self._on_rank0("use", lambda: bool(self._series.newest())):
            return None
        try:
            checkpoint = loading.load(self._trainer.model, self.folder)
        except StateError as error:
            raise StateError(
                f"{error}\nhelp: name another --checkpoint folder, or move this one away; "
                "--warm-start begins a new run from the weights that fit"
            ) from error
        folder, manifest = checkpoint.folder, checkpoint.manifest
        if manifest.seed != self._task.seed:
            raise StateError(
                f"{folder} was saved with --seed {manifest.seed}, not {self._task.seed}"
            )
        self._trainer.lineage = manifest.lineage
        self._newest, self._newest_steps = folder, manifest.steps
        return checkpoint

    def save(self, position: Position) -> None:
        """Unless this step is saved already: a step folder never changes."""
        if (steps := self._trainer.steps) == self._newest_steps:
            return
        folder = self._series.name(steps)
        # The folder's own checkpoint may be saved over, so nothing is built on it.
        adds = self._task.incremental and self._newest != self.folder
        self._trainer.save(folder, asdict(position), base=self._newest if adds else None)
        self._newest, self._newest_steps, self._wrote_newest = folder, steps, True
        self._on_rank0("save in", lambda: prune(self._series, self._task.keep, [position.origin]))

    def put_scores(self, scores: Scores) -> None:
        """Beside the checkpoint of this step, if this command has written one."""
        if self._newest and self._wrote_newest and self._newest_steps == self._trainer.steps:
            self._put_scores(self._newest, scores)

    def save_best(self, position: Position, scores: Scores) -> None:
        self._trainer.save(self._best, asdict(position))
        self._put_scores(self._best, scores)

    def best(self) -> tuple[int, Scores | None] | None:
        """The steps of the best checkpoint, and its scores."""

        def look() -> object:
            if not (self._best / MANIFEST).exists():
                return None
            scores = (best := Checkpoint.at(self._best)).scores()
            return best.manifest.steps, scores and asdict(scores)

        found = self._on_rank0("use", look)
        return (found[0], Scores(**found[1]) if found[1] else None) if found else None

    def score_best_again(self, position: Position, measure: Callable[[], Scores]) -> Scores:
        """The trainer holds the best checkpoint for a while, and is then as it was."""
        self.save(position)
        loading.load(self._trainer.model, self._best)
        self._put_scores(self._best, scores := measure())
        loading.load(self._trainer.model, self.folder)
        return scores

    def _put_scores(self, folder: Path, scores: Scores) -> None:
        self._on_rank0("save in", lambda: Checkpoint.at(folder).put_scores(scores))

    def _on_rank0(self, verb: str, work: Callable[[], object]) -> Any:
        return self._rank.on_rank0(f"cannot {verb} {self.folder}", work)
