"""The owner's side of Dual-Buffer Pipelining: rows come into a batch's cache, change, and leave."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.routing.owned import Owned, OwnedGroup
from nestc_runtime.tables.initial import initial_rows
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.tables.rows import DTYPES, empty_rows
from nestc_runtime.tables.shard import Shard
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.engine.memory import UNFILLED, Memory
from nestc_runtime.training.stages.merging import whole_gradients
from nestc_runtime.training.stages.selection import meet
from nestc_runtime.training.stages.values import Cache, Partials, Task, Totals


class _Move(NamedTuple):
    """Rows of one group on their way into a cache: these, or else those of another cache."""

    rows: Rows | None
    origins: Tensor
    places: Tensor


def retrieve(task: Task, owned: Lease[Owned], table: Shard, cache: Lease[Cache]) -> None:
    target = _open(task, owned, cache)
    step = task.step if task.setup.training else task.setup.first_step  # only training ages rows
    selected = list(_selected(task, owned))
    if task.scratch.is_host:
        for group, places, rows in selected:
            table.read(group, rows, target[group], places, step)
        return

    def fill(moves: Mapping[int, _Move]) -> None:
        for group, _, rows in selected:
            table.read(group, rows, cast(Rows, moves[group].rows), np.arange(len(rows)), step)

    groups = task.setup.spec.groups
    moves = {g: _new(empty_rows(groups[g], len(at), UNFILLED), at) for g, at, _ in selected}
    _make(task, task.scratch.upload(moves, fill=fill), {}, target)


def sync(task: Task, owned: Lease[Owned], cache: Lease[Cache]) -> None:
    target, source = _open(task, owned, cache), task.operation.source
    moves = {}
    for group, places, rows in _selected(task, owned):
        if (anew := _after_eviction(task, group, rows, unused_since=source)) is None:
            earlier = owned.get().groups[group].elsewhere[source][places]
            moves[group] = _Move(None, torch.from_numpy(earlier), torch.from_numpy(places))
        else:
            moves[group] = _new(anew, places)
    if moves:
        _make(task, task.scratch.upload(moves), cache.get(source), target)


def writeback(task: Task, owned: Lease[Owned], cache: Lease[Cache], table: Shard) -> None:
    selected = [x for x in _selected(task, owned) if not task.setup.spec.groups[x[0]].frozen]
    updated = task.scratch.download({group: cache.get()[group] for group, _, _ in selected})
    for group, places, rows in selected:
        table.write(group, rows, updated[group], places, task.step)


def norm(
    task: Task,
    owned: Lease[Owned],
    inbox: Lease[Tensor],
    partials: Lease[Partials],
    merged: Lease[Tensor] | None = None,
) -> None:
    if task.setup.spec.clip_norm is None:
        return
    for group, wanted in _trained(task, owned):
        if not task.setup.placement.is_first_copy(group):
            continue
        squares = inbox.get().new_empty(len(wanted.rows.keys))
        gradients = whole_gradients(wanted.gradients, inbox, merged)
        task.setup.kernels[group].squared_norms(*gradients, squares)
        partials.get().sums.sparse_squares.add_(squares.sum())


def update(
    task: Task,
    owned: Lease[Owned],
    inbox: Lease[Tensor],
    totals: Lease[Totals],
    cache: Lease[Cache] | None = None,
    resident: Cache | None = None,
    merged: Lease[Tensor] | None = None,
) -> None:
    held, scale, step = working_rows(cache, resident), totals.get().scale, task.step + 1
    for group, wanted in _trained(task, owned):
        lr = task.setup.spec.groups[group].optimizer.options["lr"] * task.lr_factor
        share = wanted.shares.get(task.operation.condition, wanted.gradients)
        if len(share.places):
            kernels, gradients = task.setup.kernels[group], whole_gradients(share, inbox, merged)
            kernels.update(held[group], share.places, *gradients, scale, lr, step)


def working_rows(cache: Lease[Cache] | None, resident: Cache | None) -> Cache:
    """By group, the rows that `Gradients.places` index. A plan has either kind, or both."""
    return {**(cache.get() if cache else {}), **(resident or {})}


def _new(rows: Rows, places: Ints) -> _Move:
    return _Move(rows, torch.arange(len(places)), torch.from_numpy(places))


def _make(task: Task, moves: Mapping[int, _Move], source: Cache, target: Cache) -> None:
    for group, (rows, origins, places) in moves.items():
        task.setup.kernels[group].copy(rows or source[group], origins, target[group], places)


def _open(task: Task, owned: Lease[Owned], cache: Lease[Cache]) -> Cache:
    def rows(memory: Memory, group: int, count: int) -> Rows:
        shape = task.setup.spec.groups[group]
        return Rows(
            memory.floats(count, shape.dim, name=f"weights {group}", dtype=DTYPES[shape.dtype]),
            memory.floats(count, shape.state_width, name=f"state {group}"),
        )

    counts = {group: len(wanted.rows.keys) for group, wanted in _cached(task, owned)}
    return cache.open(lambda memory: {g: rows(memory, g, count) for g, count in counts.items()})


def _after_eviction(task: Task, group: int, ids: Ints, unused_since: int) -> Rows | None:
    """New rows, if those that this earlier batch left have been evicted on their way here."""
    setup, shape = task.setup, task.setup.spec.groups[group]
    table = shape.tables[0]
    if setup.training and table.evict_after is not None and -unused_since > table.evict_after:
        return initial_rows(shape, table, ids, setup.seed)
    return None


def _trained(task: Task, owned: Lease[Owned]) -> Iterator[tuple[int, OwnedGroup]]:
    groups = task.setup.spec.groups
    return (item for item in owned.get().groups.items() if not groups[item[0]].frozen)


def _cached(task: Task, owned: Lease[Owned]) -> Iterator[tuple[int, OwnedGroup]]:
    resident = task.setup.resident
    return (item for item in owned.get().groups.items() if item[0] not in resident)


def _selected(task: Task, owned: Lease[Owned]) -> Iterator[tuple[int, Ints, Ints]]:
    """By group, the keys that meet the operation's condition: in the cache, and in the shard."""
    for group, wanted in _cached(task, owned):
        places = np.flatnonzero(meet(task.operation.keys, wanted.elsewhere, len(wanted.rows.keys)))
        if len(places):
            yield group, places, wanted.rows.keys[places]
