"""`nestc train` on one rank: check the data, take up any checkpoint, train, and evaluate."""

import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Data
from nestc_runtime.distributed.agreement import require_same
from nestc_runtime.job.curves import Curves
from nestc_runtime.job.folder import Report
from nestc_runtime.job.position import Position, fingerprint
from nestc_runtime.job.progress import EpochProgress
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.saver import Saver
from nestc_runtime.job.tasks import Training
from nestc_runtime.training.trainer import Trainer


def train(rank: Rank, task: Training) -> Report:
    data, held_out = _training_data(rank, task), _held_out_data(rank, task)
    start = Position(fingerprint(task.data), task.shuffle, rank.spec.batch)
    _require_one_task(rank, task, start, held_out)
    with rank.trainer(task.seed) as trainer, ExitStack() as logs:
        with ExitStack() as saves:
            run = _Run(rank, trainer, task, start)
            if task.checkpoints is not None:
                run.saver = Saver(rank, trainer, task, Path(task.checkpoints))
                run.position = saves.enter_context(run.saver.resumed(start))
            if task.tensorboard is not None and rank.leads:
                curves = Curves(Path(task.tensorboard), rank.spec, trainer.steps)
                run.curves = logs.enter_context(closing(curves))
            resumed_at, started = trainer.steps, time.monotonic()
            with trainer.trace(task.trace) if task.trace else nullcontext() as trace:
                while run.position.epoch < task.epochs:
                    run.train_epoch(data)
                seconds = time.monotonic() - started
        metrics = trainer.evaluate(held_out.batches()) if held_out else {}
        if run.curves:
            run.curves.add_metrics(metrics, trainer.steps)
    done = {key: getattr(run.position, key) for key in ("steps", "samples", "loss")}
    figures = {"seconds": seconds, "ranks": rank.network.size, "resumed_at": resumed_at}
    traced = {"trace": trace.summary.to_json()} if trace else {}
    return done | {"metrics": dict(metrics)} | figures | traced


class _Run:
    def __init__(self, rank: Rank, trainer: Trainer, task: Training, position: Position) -> None:
        self._rank, self._trainer, self._task = rank, trainer, task
        self.position = position
        self.saver: Saver | None = None
        self.curves: Curves | None = None

    def train_epoch(self, data: Data) -> None:
        """Or what is left of it."""
        start = self.position
        title = f"epoch {start.epoch + 1}/{self._task.epochs}"
        steps = data.estimated_steps()
        with EpochProgress(title, steps, self._rank.console, done=start.batch) as progress:
            for step in self._trainer.train(data.batches(start.epoch, start.batch)):
                progress.advance(step)
                if self.curves:
                    self.curves.add_step(step)
                if self.saver:
                    self.saver.after_step(lambda: _advanced(start, progress))
        self.position = replace(_advanced(start, progress), epoch=start.epoch + 1, batch=0)
        if self.saver:
            self.saver.after_epoch(self.position)


def _advanced(start: Position, progress: EpochProgress) -> Position:
    return replace(
        start,
        batch=start.batch + progress.steps,
        steps=start.steps + progress.steps,
        samples=start.samples + progress.samples,
        loss=progress.loss if progress.steps else start.loss,
    )


def _require_one_task(rank: Rank, task: Training, start: Position, held_out: Data | None) -> None:
    """Under torchrun each host has its own command line, and its own copy of the data."""
    saving = [task.checkpoints is not None, task.save_steps, task.save_seconds, task.restart_data]
    facts = {
        "--data": f"files with the fingerprint {start.data}",
        "--eval": f"files with the fingerprint {fingerprint(task.eval)}" if held_out else "none",
        "--epochs": task.epochs,
        "--shuffle": task.shuffle,
        "--trace": task.trace is not None,
        "checkpoint options": saving,
    }
    require_same(rank.network, facts)


def _training_data(rank: Rank, task: Training) -> Data:
    spec, share = rank.spec, rank.share
    if task.data is None:
        return GeneratedData(spec, share, task.seed)
    seed = task.seed if task.shuffle else None
    return FileData(task.data, spec.inputs, spec.inputs_of(spec.train), share, seed)


def _held_out_data(rank: Rank, task: Training) -> Data | None:
    spec, share = rank.spec, rank.share
    if not spec.metrics:
        return None
    if task.eval is not None:
        return FileData(task.eval, spec.inputs, spec.inputs_of(spec.evaluate), share)
    return GeneratedData(spec, share, task.seed, held_out=True) if task.data is None else None
