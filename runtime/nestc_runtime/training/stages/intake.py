"""From the user's iterator to micro-batches on the device. None of this depends on a weight."""

from typing import cast

import numpy as np

from nestc_runtime.batches.columns import checked, no_samples
from nestc_runtime.errors import BatchError
from nestc_runtime.routing.staging import Staged, stage
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.feed import Feed, Item
from nestc_runtime.training.negatives import with_negatives
from nestc_runtime.training.stages.values import LocalBatch, Setup, StagedBatch, Task


def read(task: Task, source: Feed, raw: Lease[Item]) -> None:
    raw.put(source.item(task.batch))


def local_batch(item: Item, setup: Setup) -> LocalBatch:
    """With no batch, or a bad one, it has no samples."""
    columns, failure = None, None
    if isinstance(item, BaseException):
        failure = item
    elif item is not None:
        try:
            columns = checked(item, setup.spec, setup.needs)
        except BatchError as error:
            failure = error
    columns = columns or no_samples(setup.spec, setup.needs)
    return LocalBatch(columns, item is not None, failure, columns.samples)


def prefetch(
    task: Task,
    staged: Lease[StagedBatch],
    raw: Lease[Item] | None = None,
    dealt: Lease[LocalBatch] | None = None,
) -> None:
    setup = task.setup
    hand = local_batch(raw.get(), setup) if raw else cast(Lease[LocalBatch], dealt).get()
    columns = with_negatives(hand.columns, setup.needs, setup.seed, task.step)
    places = hand.deal.places if hand.deal else np.arange(hand.given)
    cut = stage(columns, places, setup.spec, setup.needs, setup.placement, setup.plan)
    loss_items = [columns.count(loss.tokens) for loss in setup.spec.losses if setup.training]
    staged.put(StagedBatch(cut, hand.has_batch, hand.failure, hand.given, loss_items, hand.deal))


def h2d(task: Task, staged: Lease[StagedBatch], batch: Lease[Staged]) -> None:
    batch.open(lambda memory: memory.upload(staged.get().staged))
