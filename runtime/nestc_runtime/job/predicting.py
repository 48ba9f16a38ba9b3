"""`nestc eval` and `nestc predict` on one rank: a checkpoint's model reads some data."""

from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.data.kept import KeptColumns
from nestc_runtime.data.shares import Batch
from nestc_runtime.dense.graph import Output
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.folder import Report
from nestc_runtime.job.output_file import output_file
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Evaluation, Inference
from nestc_runtime.model.ranking import require_finite


def evaluate(rank: Rank, task: Evaluation) -> Report:
    spec, network = rank.spec, rank.network
    data = rank.files(task, task.data, spec.evaluate)
    samples = torch.zeros(1, dtype=torch.int64)

    def counted(batch: Batch) -> Batch:
        samples.add_(_rows_in(batch))
        return batch

    with rank.trained(task.checkpoint) as (trainer, checkpoint):
        metrics = trainer.evaluate(map(counted, data.batches()))
    network.all_reduce(samples)
    return {"metrics": metrics, "samples": int(samples)} | _origin(checkpoint, network)


def predict(rank: Rank, task: Inference) -> Report:
    """Rank 0 writes every rank's outputs, in the order of the data."""
    spec, network = rank.spec, rank.network
    data = rank.files(task, task.data, spec.predict)
    kept = KeptColumns(data, task.keep) if task.keep and rank.leads else None
    with ExitStack() as stack:
        file = stack.enter_context(output_file(Path(task.output))) if rank.leads else None
        with rank.trained(task.checkpoint) as (trainer, checkpoint):
            rows = 0
            for own in trainer.predict(data.batches()):
                outputs = {name: _gathered(output, network) for name, output in own.items()}
                for name, output in outputs.items():
                    require_finite(f"the output `{name}`", output, rows)
                rows += _rows_in(outputs)
                if file:
                    file.add(outputs, kept and kept.take(_rows_in(outputs)))
    return {"samples": rows} | _origin(checkpoint, network)


def _origin(checkpoint: Checkpoint, network: Network) -> Report:
    steps = checkpoint.manifest.steps
    return {"steps": steps, "ranks": network.size, "checkpoint": str(checkpoint.folder)}


def _rows_in(columns: Batch) -> int:
    column = next(iter(columns.values()))
    return len(column if isinstance(column, Tensor) else column[1])


def _gathered(output: Output, network: Network) -> Output:
    def joined(own: Tensor) -> Tensor:
        return torch.cat(list(network.all_gather(own)))

    return joined(output) if isinstance(output, Tensor) else (joined(output[0]), joined(output[1]))
