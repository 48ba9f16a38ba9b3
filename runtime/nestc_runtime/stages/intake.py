"""From the user's iterator to the owners' lists of rows. None of this depends on a weight."""

import numpy as np
import torch

from nestc_runtime.arrays import Ints, starts_of
from nestc_runtime.batches.columns import checked, no_samples
from nestc_runtime.batches.feed import Feed, Item
from nestc_runtime.batches.staging import Staged, stage
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.engine.executor import EndOfRun
from nestc_runtime.errors import BatchError
from nestc_runtime.network import Network
from nestc_runtime.sequences.negatives import with_negatives
from nestc_runtime.stages.faults import end_with_fault
from nestc_runtime.stages.values import Routed, Share, Task
from nestc_runtime.tables.owned import Owned
from nestc_runtime.tables.requests import Requests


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


def route(task: Task, staged: Lease[Share], requests: Lease[Routed], network: Network) -> None:
    """Sends each key to its owner. Here too the ranks agree on whether there is such a batch."""
    share = staged.get()
    words, counts = share.staged.requests.packed(network.size)
    facts = [share.has_batch, share.failure is not None, share.samples, *share.loss_items]
    header = np.column_stack([counts, np.tile(facts, (network.size, 1))])
    ones = np.ones_like(counts)
    asked, has_batch, failed, samples, *loss_items = _exchange(header, ones, ones, network).T
    if failed.any():
        end_with_fault(task, share.failure, network)
    if not has_batch.any():
        raise EndOfRun
    firsts = starts_of(samples)
    _refuse_split_runs(task, firsts)
    requests.put(
        Routed(
            Requests.unpacked(_exchange(words, counts, asked, network), asked),
            share.has_batch,
            first_place=int(firsts[network.rank]),
            samples=int(firsts[-1]),
            loss_items=[int(items.sum()) for items in loss_items],
        )
    )


def index(task: Task, requests: Lease[Routed], owned: Lease[Owned]) -> None:
    setup, asked = task.setup, requests.get().requests
    wanted = Owned.of(asked, setup.placement, setup.plan.micro_batches, setup.resident)
    owned.open(lambda memory: memory.upload(wanted))


def _exchange(lines: Ints, counts: Ints, incoming: Ints, network: Network) -> Ints:
    received = np.empty((incoming.sum(), lines.shape[1]), np.int64)
    sent = torch.from_numpy(lines)
    network.exchange(sent, counts.tolist(), torch.from_numpy(received), incoming.tolist())
    return received


def _refuse_split_runs(task: Task, firsts: Ints) -> None:
    run = task.setup.spec.sample_group if task.setup.training else 1
    for rank in np.flatnonzero((firsts[:-1] % run != 0) & (np.diff(firsts) > 0)):
        raise EndOfRun(
            BatchError(
                f"{task.name}: rank {rank}'s share begins at sample {firsts[rank]}, which splits a "
                f"`group` of {run}; give every rank but the last a multiple of {run} samples"
            )
        )
