"""`nestc train` on one rank: check the data, take up any checkpoint, train, and evaluate."""

import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from pathlib import Path

from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.checkpoints.source import reading_together
from nestc_runtime.distributed.agreement import require_same
from nestc_runtime.errors import warn
from nestc_runtime.job.course import Course, Epochs, refuse_generated_data
from nestc_runtime.job.curves import Curves
from nestc_runtime.job.folder import Report
from nestc_runtime.job.loop import Loop
from nestc_runtime.job.new_files import NewFiles
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.saver import Saver
from nestc_runtime.job.tasks import Training
from nestc_runtime.job.validation import HeldOut
from nestc_runtime.training.trainer import Trainer

_OWN_TO_A_HOST = ("data", "eval", "checkpoints", "warm_start", "trace")  # paths may differ


def train(rank: Rank, task: Training) -> Report:
    _require_one_task(rank, task)
    course: Course = NewFiles(rank, task) if task.new_only else Epochs(rank, task)
    held_out = HeldOut(rank, task)
    _require_same_files(rank, course, held_out)
    with rank.trainer(task.seed) as trainer, ExitStack() as stack:
        saver = None
        if task.checkpoints is not None:
            saver = Saver(rank, trainer, task, Path(task.checkpoints))
            stack.enter_context(saver.holding())
        saved = saver.resume() if saver else None
        report = _take_up(rank, trainer, task, saved)
        position = course.begin(saved.manifest if saved else None)
        loop = Loop(rank, trainer, task, held_out, saver, position)
        if task.tensorboard is not None and rank.leads:
            curves = Curves(Path(task.tensorboard), rank.spec, trainer.steps)
            loop.curves = stack.enter_context(closing(curves))
        report["resumed_at"], started = trainer.steps, time.monotonic()
        with trainer.trace(task.trace) if task.trace else nullcontext() as trace:
            loop.train(course)
            report["seconds"] = time.monotonic() - started
        report = loop.finish() | report | {"ranks": rank.network.size, "device": rank.device}
    report |= {"given_up": rank.spec.given_up} if rank.spec.given_up else {}
    return report | ({"trace": trace.summary.to_json()} if trace else {})


def _take_up(rank: Rank, trainer: Trainer, task: Training, saved: Checkpoint | None) -> Report:
    """Checks a checkpoint that has been resumed, or else makes the warm start that is asked for."""
    if saved:
        if not task.data:
            refuse_generated_data(saved.folder, saved.manifest, task)
        if task.warm_start and not saved.manifest.lineage.warm_start:
            warn(f"--warm-start is not used, because {saved.folder} is there to resume from")
        rank.took_weights_from(saved)
        rank.note(f"resuming from {saved.folder}")
    if saved or task.warm_start is None:
        return {}
    with reading_together(rank.network, Path(task.warm_start)) as start:
        if not task.data:
            refuse_generated_data(start.folder, start.manifest, task)
        rank.took_weights_from(start)
        return {"warm_start": asdict(trainer.load(start.folder, partial=True))}


def _require_same_files(rank: Rank, course: Course, held_out: HeldOut) -> None:
    """Under torchrun each host may have its own copy of the data."""
    facts = {
        "--data": f"files with the fingerprint {course.fingerprint}",
        "--eval": f"files with the fingerprint {held_out.fingerprint or 'none'}",
    }
    require_same(rank.network, facts)


def _require_one_task(rank: Rank, task: Training) -> None:
    """Under torchrun each host has its own command line."""
    facts: dict[str, object] = {}
    for name, value in asdict(task).items():
        if name not in ("seed", "keep", "tensorboard", "log"):  # the trainer's, and rank 0's
            shared = value is not None if name in _OWN_TO_A_HOST else value
            facts[f"--{name.replace('_', '-')}"] = shared
    require_same(rank.network, facts)
