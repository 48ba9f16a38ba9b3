"""From the user's iterator to micro-batches on the device. None of this depends on a weight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from nestc_runtime.batches.checking import checked, columns_of, no_samples
from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.indexing.host import HOST
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lengths
from nestc_runtime.errors import BatchError
from nestc_runtime.plan import Kind
from nestc_runtime.routing.staging import Part, stage
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.feed import Feed, Item
from nestc_runtime.training.negatives import with_negatives
from nestc_runtime.training.stages.values import LocalBatch, Prefetched, Setup, Task, stage_of


class Uploaded(NamedTuple):
    """A micro-batch, with what the dense pass reads of it on the device."""

    source: Part
    samples: Tensor
    floats: Mapping[str, Tensor]
    lengths: Mapping[str, Lengths]


@stage_of(Kind.READ)
def read(task: Task, source: Feed, raw: Lease[Item]) -> None:
    raw.put(source.item(task.batch))


def local_batch(item: Item, setup: Setup) -> LocalBatch:
    on_host = setup.plan.reorders_samples
    backend, columns, failure = HOST if on_host else setup.device.indexing, None, None
    if isinstance(item, BaseException):
        failure = item
    elif item is not None:
        try:
            columns = (checked if on_host else columns_of)(item, setup.spec, setup.needs, backend)
        except BatchError as error:
            failure = error
    columns = columns or no_samples(setup.spec, setup.needs, backend)
    return LocalBatch(columns, item is not None, failure, columns.samples)


@stage_of(Kind.PREFETCH)
def prefetch(
    task: Task,
    staged: Lease[Prefetched],
    raw: Lease[Item] | None = None,
    dealt: Lease[LocalBatch] | None = None,
) -> None:
    setup, spec, needs = task.setup, task.setup.spec, task.setup.needs
    local = local_batch(raw.get(), setup) if raw else cast(Lease[LocalBatch], dealt).get()
    columns = with_negatives(local.columns, needs, setup.seed, task.step)
    moves = local.rebalance
    places = torch.from_numpy(moves.places) if moves else torch.arange(local.given)
    cut = stage(columns, places, spec, needs, setup.placement, setup.plan, setup.device.indexing)
    loss_items = [columns.count(loss.tokens) for loss in spec.losses if setup.training]
    kept = _kept_by_masks(columns, setup) if setup.training and columns.samples else {}
    staged.put(Prefetched(local, cut, loss_items, kept))


def _kept_by_masks(columns: Columns, setup: Setup) -> dict[int, Tensor]:
    """The masks are computed on the device, as the losses will be, so the two cannot disagree."""
    spec, backend = setup.spec, setup.device.indexing
    if (needs := spec.masks) is None:
        return {}
    columns = columns.to(backend)
    floats = {x: torch.from_numpy(columns.floats[x]) for x in needs.inputs if x in columns.floats}
    lengths = {x.name: columns.lists[x.name].lengths for x in spec.inputs_of(needs) if x.is_list}
    mirrored = map(Lengths, backend.upload(list(lengths.values())), lengths.values())
    batch = MicroBatch(
        dict(zip(floats, backend.upload(list(floats.values())), strict=True)),
        dict(zip(lengths, mirrored, strict=True)),
        lookups=(),
        targets=[columns.target(target) for target in needs.targets],
        places=backend.arange(columns.samples),
        step=0,
        statistics={},
    )
    masked = (number for number, loss in enumerate(spec.losses) if loss.masked)
    return {n: (mask != 0).sum() for n, mask in zip(masked, setup.masks(batch), strict=True)}


@stage_of(Kind.H2D)
def h2d(task: Task, staged: Lease[Prefetched], batch: Lease[Sequence[Uploaded]]) -> None:
    """The ids are on the device already. Floats and lengths follow, in a copy each."""
    setup, parts = task.setup, staged.get().staged.parts
    upload, listed = setup.device.indexing.upload, setup.measured_lists
    lengths = [part.columns.all_lengths(listed) for part in parts]
    floats = iter(upload([torch.from_numpy(x) for p in parts for x in p.columns.floats.values()]))
    integers = iter(
        upload([x for p, own in zip(parts, lengths, strict=True) for x in (p.samples, own)])
    )
    uploaded = [
        Uploaded(
            part,
            next(integers),
            {name: next(floats) for name in part.columns.floats},
            dict(zip(listed, map(Lengths, next(integers), own), strict=True)),
        )
        for part, own in zip(parts, lengths, strict=True)
    ]
    batch.put(uploaded)
