"""What each rank does: check the data, train for some epochs, and evaluate."""

import importlib.util
import math
import sys
import time
from pathlib import Path
from types import ModuleType

from rich.console import Console

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Data, Share
from nestc_runtime.job.folder import Job, Report
from nestc_runtime.job.progress import EpochProgress
from nestc_runtime.spec import Spec
from nestc_runtime.trainer import Trainer


def run(job: Job, rank: int, world_size: int) -> Report:
    console = Console(stderr=True, quiet=rank != 0)
    package = _import_package(Path(job.package))
    spec: Spec = importlib.import_module(".spec", package.__name__).SPEC
    share = Share(spec.batch, rank, world_size, spec.sample_group)
    data, held_out = _training_data(job, spec, share), _held_out_data(job, spec, share)
    sys.path[:0] = job.module_folders
    with package.Trainer(seed=job.seed, device=job.device) as trainer:
        started = time.monotonic()
        epochs = [_train_epoch(trainer, data, epoch, job, console) for epoch in range(job.epochs)]
        seconds, loss = time.monotonic() - started, epochs[-1].loss
        metrics = trainer.evaluate(held_out.batches()) if held_out else {}
    if not math.isfinite(loss):
        console.out(f"warning: the loss is {loss}; try a lower learning rate", highlight=False)
    steps, samples = sum(each.steps for each in epochs), sum(each.samples for each in epochs)
    return Report(steps, samples, loss, dict(metrics), seconds, world_size)


def _import_package(folder: Path) -> ModuleType:
    """Under a name of its own, since a user's module may well share the pipeline's."""
    found = importlib.util.spec_from_file_location(f"_nestc_{folder.name}", folder / "__init__.py")
    assert found and found.loader
    sys.modules[found.name] = package = importlib.util.module_from_spec(found)
    found.loader.exec_module(package)
    return package


def _training_data(job: Job, spec: Spec, share: Share) -> Data:
    if job.data is None:
        return GeneratedData(spec, share, job.seed)
    seed = job.seed if job.shuffle else None
    return FileData(job.data, spec.inputs, spec.inputs_of(spec.train), share, seed)


def _held_out_data(job: Job, spec: Spec, share: Share) -> Data | None:
    if not spec.metrics:
        return None
    if job.eval is not None:
        return FileData(job.eval, spec.inputs, spec.inputs_of(spec.evaluate), share)
    return GeneratedData(spec, share, job.seed, held_out=True) if job.data is None else None


def _train_epoch(
    trainer: Trainer, data: Data, epoch: int, job: Job, console: Console
) -> EpochProgress:
    title = f"epoch {epoch + 1}/{job.epochs}"
    with EpochProgress(title, data.estimated_steps(), console) as progress:
        for step in trainer.train(data.batches(epoch)):
            progress.advance(step)
    return progress
