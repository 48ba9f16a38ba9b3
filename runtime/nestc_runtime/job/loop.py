"""The steps of `nestc train`, and the saves and evaluations between them."""

import math
import signal
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace

from nestc_runtime.checkpoints.fit import program_of
from nestc_runtime.data.paths import describe
from nestc_runtime.job.course import Course, Epoch
from nestc_runtime.job.curves import Curves
from nestc_runtime.job.folder import Report, Stopped
from nestc_runtime.job.position import Position
from nestc_runtime.job.progress import EpochProgress
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.run_log import RunLog
from nestc_runtime.job.saver import Saver
from nestc_runtime.job.tasks import SAVE_SECONDS, Training
from nestc_runtime.job.validation import HeldOut, Validator
from nestc_runtime.job.votes import Verdict, Votes
from nestc_runtime.training.trainer import Trainer

FOLLOW_SECONDS = 0.25  # between two looks for new files
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class _Period:
    """Of steps or of time. The ranks' clocks differ, so they vote on whether the time has come."""

    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self.is_given = bool(steps or seconds)
        self._steps, self._seconds = steps, seconds or math.inf
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    def has_passed(self) -> bool:
        return time.monotonic() - self._started >= self._seconds

    def ends_at(self, steps: int) -> bool:
        return bool(self._steps and steps % self._steps == 0)


class Loop:
    """Every method is a collective."""

    def __init__(
        self,
        rank: Rank,
        trainer: Trainer,
        task: Training,
        held_out: HeldOut,
        saver: Saver | None,
        position: Position,
    ) -> None:
        self._rank, self._trainer, self._task = rank, trainer, task
        self._held_out, self._saver, self._votes = held_out, saver, Votes(rank.network)
        self.curves: Curves | None = None
        self._log = RunLog(task.log if rank.leads else None)
        self._log.add("settings", self._settings())
        self._validator = Validator(rank, trainer, task, held_out, saver)
        self._position = self._validator.recall_best(position)
        self._saves_each_epoch = task.follow or not (task.save_steps or task.save_seconds)
        default = SAVE_SECONDS if saver and not task.save_steps else None
        self._saves = _Period(task.save_steps, task.save_seconds or default)
        self._evaluations = _Period(task.eval_steps, task.eval_seconds)
        self._validates = self._evaluations.is_given or task.keep_best is not None
        self._first_step = trainer.steps

    def train(self, course: Course) -> None:
        """With checkpoints, a signal here only asks for a save and a stop."""
        has_stopped = self._validator.is_out_of_patience(self._position)
        self._position = replace(self._position, stopped_early=has_stopped)
        self._held_out.warn_of_earlier_overlap(self._trainer.lineage)
        with self._votes.hearing(*_STOPS) if self._saver else nullcontext():
            while not self._position.stopped_early:
                if epoch := course.next_epoch(self._position, self._trainer.lineage):
                    self._train_epoch(epoch)
                elif self._task.follow:
                    time.sleep(FOLLOW_SECONDS)
                    self._stop_if(self._votes.now().stop)
                else:
                    break

    def finish(self) -> Report:
        if self._trainer.steps > self._first_step:
            self._save()
        if self._held_out.data and not self._validator.scores():
            self._evaluate()
        position, best, scores = self._position, self._validator.best, self._validator.scores()
        report: Report = {key: getattr(position, key) for key in ("steps", "samples", "loss")}
        report["metrics"] = dict(scores.metrics) if scores else {}
        if self._validates:
            is_cut_short = position.stopped_early and position.epoch < self._task.epochs
            report |= {"history": list(position.history), "stopped_early": is_cut_short}
        return report | ({"best": {"step": best[0], "metrics": best[1].metrics}} if best else {})

    def _train_epoch(self, epoch: Epoch) -> None:
        trainer, start, votes = self._trainer, epoch.start, self._votes
        self._held_out.warn_of_overlap(epoch.paths)
        trainer.lineage = epoch.lineage.with_files(epoch.files, finished=False)
        self._position = start

        def log(figures: Mapping[str, object]) -> None:
            self._log.add("progress", {"data": epoch.title, **figures})

        estimate, console = epoch.data.estimated_steps(), self._rank.console
        with EpochProgress(epoch.title, estimate, console, done=start.batch, log=log) as progress:
            for step in trainer.train(epoch.batches()):
                epoch.read_ahead()
                progress.advance(step)
                if self.curves:
                    self.curves.add_step(step)
                if progress.steps == epoch.length or not (self._saver or self._validates):
                    continue
                due = self._due(votes.after_step(*self._clocks()))
                if due != Verdict():
                    self._advance(start, progress)
                    self._pause(due)
                if self._position.stopped_early:
                    return
        self._advance(start, progress)
        self._position = replace(self._position, epoch=start.epoch + 1, batch=0)
        trainer.lineage = trainer.lineage.with_files(epoch.files, finished=True)
        self._end_epoch(epoch, trained=bool(progress.steps))

    def _end_epoch(self, epoch: Epoch, trained: bool) -> None:
        due = self._due(self._votes.now(*self._clocks()))
        by_default = not self._evaluations.is_given and bool(self._validates or self._task.follow)
        save = due.save or self._saves_each_epoch or epoch.is_final
        if save and not self._validates:
            self._save()  # an evaluation takes time and can fail, and nothing depends on this one
        self._pause(Verdict(save, due.stop, trained and (due.evaluate or by_default)))

    def _clocks(self) -> tuple[bool, bool]:
        return self._saves.has_passed(), self._evaluations.has_passed()

    def _due(self, voted: Verdict) -> Verdict:
        steps = self._trainer.steps
        evaluate = voted.evaluate or self._evaluations.ends_at(steps)
        return Verdict(voted.save or self._saves.ends_at(steps), voted.stop, evaluate)

    def _pause(self, due: Verdict) -> None:
        """The evaluation comes first, so that a resumed run finds it in its history."""
        if due.evaluate and self._held_out.data:
            self._evaluate()
        if due.save or due.stop:
            self._save()
        self._stop_if(due.stop)

    def _advance(self, start: Position, progress: EpochProgress) -> None:
        self._position = replace(
            self._position,
            batch=start.batch + progress.steps,
            steps=start.steps + progress.steps,
            samples=start.samples + progress.samples,
            loss=progress.loss if progress.steps else start.loss,
        )

    def _save(self) -> None:
        if self._saver:
            self._saver.save(self._position)
            if scores := self._validator.scores():
                self._saver.put_scores(scores)
            self._saves.restart()

    def _evaluate(self) -> None:
        self._position = self._validator.evaluate(self._position)
        scores, steps = self._validator.scores(), self._trainer.steps
        assert scores is not None
        if self._saver:
            self._saver.put_scores(scores)
        if self.curves:
            self.curves.add_metrics(scores.metrics, steps)
        self._log.add("evaluation", {"step": steps, "metrics": scores.metrics})
        if self._validates or self._task.follow:
            figures = "  ".join(f"{name} {value:.4f}" for name, value in scores.metrics.items())
            is_best = self._validator.best and self._validator.best[0] == steps
            line = f"evaluated step {steps:,}  {figures}{'  (the best so far)' if is_best else ''}"
            self._rank.console.out(line, highlight=False)
        self._evaluations.restart()

    def _stop_if(self, heard: signal.Signals | None) -> None:
        if heard and self._saver:
            if self._trainer.steps > self._first_step:
                self._save()
            saved = f"the run is saved in {self._saver.folder} at step {self._trainer.steps:,}"
            raise Stopped(f"stopped by {heard.name}; {saved}")

    def _settings(self) -> dict[str, object]:
        program = program_of(self._trainer.model)
        sources = {"data": self._task.data, "eval": self._task.eval}
        without_passwords = {key: list(map(describe, each or ())) for key, each in sources.items()}
        return {
            "pipeline": self._rank.spec.name,
            "step": self._trainer.steps,
            "ranks": self._rank.network.size,
            "options": asdict(self._task) | without_passwords,
            "overrides": program and program.overrides,
            "settings": program and program.settings,
        }
