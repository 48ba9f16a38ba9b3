"""From the user's iterator to micro-batches on the device. None of this depends on a weight."""

from nestc_runtime.batches.columns import checked, no_samples
from nestc_runtime.batches.feed import Feed, Item
from nestc_runtime.batches.staging import Staged, stage
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.errors import BatchError
from nestc_runtime.sequences.negatives import with_negatives
from nestc_runtime.stages.values import Share, Task


def read(task: Task, source: Feed, raw: Lease[Item]) -> None:
    raw.put(source.item(task.batch))


def prefetch(task: Task, raw: Lease[Item], staged: Lease[Share]) -> None:
    setup, item = task.setup, raw.get()
    columns, failure = None, None
    if isinstance(item, BaseException):
        failure = item
    elif item is not None:
        try:
            columns = checked(item, setup.spec, setup.needs)
        except BatchError as error:
            failure = error
    columns = columns or no_samples(setup.spec, setup.needs)
    columns = with_negatives(columns, setup.needs, setup.seed, task.step)
    cut = stage(columns, setup.spec, setup.needs, setup.placement, setup.plan)
    loss_items = [columns.count(loss.tokens) for loss in setup.spec.losses if setup.training]
    staged.put(Share(cut, item is not None, failure, columns.samples, loss_items))


def h2d(task: Task, staged: Lease[Share], batch: Lease[Staged]) -> None:
    batch.open(lambda memory: memory.upload(staged.get().staged))
