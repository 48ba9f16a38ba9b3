"""The owner's side of Dual-Buffer Pipelining: rows come into a batch's cache, change, and leave."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.hashing import mix
from nestc_runtime.core.indexing.backend import ABSENT, index_kernel
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.seeds import derive
from nestc_runtime.plan import Kind
from nestc_runtime.routing.owned import Owned, OwnedGroup, Selection
from nestc_runtime.tables.changes import Changes
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.tables.rows import DTYPES, empty_rows, initial_rows
from nestc_runtime.tables.shard import Shard
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.engine.memory import Memory
from nestc_runtime.training.stages.rehearsal import rehearse_update
from nestc_runtime.training.stages.values import Cache, Partials, Task, Totals, stage_of


class Resident(NamedTuple):
    """The tables that are updated in place, and the record of which of their rows have changed."""

    groups: Mapping[int, Rows]
    changes: Changes


@stage_of(Kind.RETRIEVE)
def retrieve(task: Task, owned: Lease[Owned], table: Shard, cache: Lease[Cache]) -> None:
    """The host reads only the distinct rows that no sync will supply."""
    setup, target = task.setup, _open(task, owned, cache)
    for group, (places, rows) in _selected(task, owned).items():
        wanted = setup.device.download(rows)().numpy()
        step: Ints | int = setup.first_step  # only training ages rows
        if setup.training:
            step = task.step - _since_renewal(task, owned, group, places)
        if setup.device.shares_host_memory:
            table.read(group, wanted, target[group], places.numpy(), step)
        else:
            pinned = empty_rows(setup.spec.groups[group], len(wanted), pin_memory=True)
            table.read(group, wanted, pinned, np.arange(len(wanted)), step)
            _put(task, group, pinned, target[group], places)


@stage_of(Kind.SYNC)
def sync(task: Task, owned: Lease[Owned], cache: Lease[Cache]) -> None:
    setup, target, source = task.setup, _open(task, owned, cache), task.operation.source
    for group, (places, rows) in _selected(task, owned).items():
        shape = setup.spec.groups[group]
        earlier = owned.get().groups[group].elsewhere[source].index_select(0, places)
        setup.kernels[group].copy(cache.get(source).groups[group], earlier, target[group], places)
        limit = shape.tables[0].evict_after
        if setup.training and limit is not None and -source > limit:  # evicted on their way here
            unused_for = -source - _since_renewal(task, owned, group, places)
            gone = torch.from_numpy(np.broadcast_to(unused_for, len(places)) > limit)
            ids, into = (x[gone] for x in setup.device.download((rows, places))())
            anew = initial_rows(shape, shape.tables[0], ids, setup.seed)
            _put(task, group, anew, target[group], setup.device.upload(into))


@stage_of(Kind.WRITEBACK)
def writeback(task: Task, owned: Lease[Owned], cache: Lease[Cache], table: Shard) -> None:
    groups, held = task.setup.spec.groups, cache.get()
    selected = {g: x for g, x in _selected(task, owned).items() if not groups[g].frozen}
    if not selected:
        return
    arrived = task.setup.device.download({g: (held.groups[g], *x) for g, x in selected.items()})()
    if held.verdict is None or held.verdict().commits:  # or it would add rows to a dynamic table
        for group, (updated, places, rows) in arrived.items():
            table.write(group, rows.numpy(), updated, places.numpy(), task.step)


@stage_of(Kind.NORM)
def norm(
    task: Task,
    owned: Lease[Owned],
    inbox: Lease[Tensor],
    partials: Lease[Partials],
    merged: Lease[Tensor] | None = None,
) -> None:
    if task.setup.spec.clip_norm is None:
        return
    for group, wanted in _trained(owned):
        if task.setup.placement.is_first_copy(group):
            squares = inbox.get().new_empty(len(wanted.places))
            task.setup.kernels[group].squared_norms(*_gradients(wanted, inbox, merged), squares)
            partials.get().sums.sparse_squares.add_(squares.sum())


@stage_of(Kind.UPDATE)
def update(
    task: Task,
    owned: Lease[Owned],
    inbox: Lease[Tensor],
    totals: Lease[Totals],
    cache: Lease[Cache] | None = None,
    resident: Resident | None = None,
    merged: Lease[Tensor] | None = None,
) -> None:
    """It is launched before the host has heard whether the step commits."""
    held, sums, step = working_rows(cache, resident), totals.get(), task.step + 1
    if cache:
        cache.get().verdict = sums.verdict
    for group, wanted in _trained(owned):
        lr = task.setup.spec.groups[group].optimizer.options["lr"] * task.lr_factor
        places, gradients = (
            wanted.updated[task.operation.condition],
            _gradients(wanted, inbox, merged),
        )
        if group in task.setup.admissions:
            places = _admitted(task, group, wanted, places, sums)
        keys = _rounding_keys(task, group, wanted)
        if task.setup.rehearsal:
            rehearse_update(
                task.setup,
                group,
                held[group],
                wanted.rows.keys,
                places,
                gradients,
                sums.scale,
                lr,
                step,
                keys,
            )
            continue
        places = places.masked_fill(sums.failed, ABSENT)
        kernels = task.setup.kernels[group]
        kernels.update(held[group], places, *gradients, sums.scale, lr, step, keys)
        if resident and group in resident.groups:
            resident.changes.note(group, places)


def _admitted(task: Task, group: int, wanted: OwnedGroup, places: Tensor, sums: Totals) -> Tensor:
    """`places`, less the ids that get no row yet. Counting them waits for the verdict."""
    device, admission = task.setup.device, task.setup.admissions[group]
    ids, kept = (x.numpy().copy() for x in device.download((wanted.rows.keys, places))())
    used = np.flatnonzero(kept != ABSENT)
    kept[used[~admission.use(ids[used], task.step, sums.verdict().commits)]] = ABSENT
    return device.upload(torch.from_numpy(kept))


def _rounding_keys(task: Task, group: int, wanted: OwnedGroup) -> Tensor | None:
    """A hash of the seed, the step and each row's id, and so of nothing that sharding changes."""
    setup, backend = task.setup, task.setup.device.indexing
    if setup.spec.groups[group].rounding != "stochastic":
        return None
    ids = setup.placement.group_ids(group, wanted.rows.keys, backend)
    keys = backend.empty(len(ids))
    backend.run(_salt, len(ids), ids, derive("rounding", setup.seed, task.step), keys)
    return keys


@index_kernel
def _salt(i: Tensor, ids: Tensor, salt: int, keys: Tensor) -> None:
    keys[i] = mix(mix(ids[i]) ^ salt)


def working_rows(cache: Lease[Cache] | None, resident: Resident | None) -> Mapping[int, Rows]:
    """By group, the rows that `OwnedGroup.places` index. A plan has either kind, or both."""
    return {**(cache.get().groups if cache else {}), **(resident.groups if resident else {})}


def _since_renewal(task: Task, owned: Lease[Owned], group: int, places: Tensor) -> Ints | int:
    """For each row, how many steps ago its first use was among those whose updates it may lack.

    A stale row lacks those steps' updates, but they have still kept it from being evicted. So
    eviction is judged at the first of them, or at this step if there is none.
    """
    setup, elsewhere = task.setup, owned.get().groups[group].elsewhere
    if setup.spec.groups[group].tables[0].evict_after is None or not setup.plan.renewals_seen:
        return 0
    distances = torch.zeros_like(places)
    for distance in range(1, setup.plan.renewals_seen + 1):
        distances.masked_fill_(elsewhere[-distance].index_select(0, places) != ABSENT, distance)
    return setup.device.download(distances)().numpy()


def _gradients(
    wanted: OwnedGroup, inbox: Lease[Tensor], merged: Lease[Tensor] | None
) -> tuple[Tensor, Jagged]:
    """A buffer, and for each row the offsets in it that add up to the global batch's gradient."""
    if wanted.merged is None:
        assert wanted.arrivals is not None
        return inbox.get(), wanted.arrivals
    assert merged is not None, "the compiler gives replicated tables a plan with a merge"
    return merged.get(), wanted.merged


def _put(task: Task, group: int, rows: Rows, target: Rows, places: Tensor) -> None:
    """Copies rows from the host to those places of a cache."""
    device = task.setup.device
    arrived = Rows(*map(device.upload, rows))
    task.setup.kernels[group].copy(arrived, device.indexing.arange(len(places)), target, places)


def _open(task: Task, owned: Lease[Owned], cache: Lease[Cache]) -> Mapping[int, Rows]:
    def rows(memory: Memory, group: int, count: int) -> Rows:
        shape = task.setup.spec.groups[group]
        return Rows(
            memory.floats(count, shape.dim, name=f"weights {group}", dtype=DTYPES[shape.dtype]),
            memory.floats(count, shape.state_width, name=f"state {group}"),
        )

    groups = owned.get().groups
    counts = {g: len(groups[g].places) for g in groups if g not in task.setup.resident}
    return cache.open(lambda x: Cache({g: rows(x, g, count) for g, count in counts.items()})).groups


def _trained(owned: Lease[Owned]) -> Iterator[tuple[int, OwnedGroup]]:
    return (item for item in owned.get().groups.items() if item[1].arrivals is not None)


def _selected(task: Task, owned: Lease[Owned]) -> dict[int, Selection]:
    """By cached group, the rows that meet the operation's condition, if any do."""
    found = {g: x.copied.get(task.operation.keys) for g, x in owned.get().groups.items()}
    return {group: each for group, each in found.items() if each and len(each.places)}
