"""Cuts a batch into micro-batches, and works out which rows each needs and where they will lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.arrays import Ints, joined, starts_of
from nestc_runtime.batches.clustering import split
from nestc_runtime.batches.columns import Columns
from nestc_runtime.batches.lists import Lists
from nestc_runtime.plan import Plan
from nestc_runtime.spec import Ids, Lookup, Pass, Spec
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.keys import collect, deduplicate
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.requests import Layout, Requests


class GroupUse(NamedTuple):
    """One micro-batch's lookups in one group of tables. Each vector looked up is a bag of rows."""

    lookups: Sequence[int]  # their places in `Pass.lookups`
    sizes: Sequence[int]  # how many bags each has
    bags: Segments  # each bag's offsets in `rows`
    uses: Segments  # the bags that hold each distinct key
    gradient_offsets: Tensor  # each distinct key's, in `grads`


@dataclass(frozen=True)
class Part:
    """One micro-batch, before its rows arrive."""

    samples: Tensor  # their places in this rank's share
    floats: Mapping[str, Tensor]
    lengths: Mapping[str, Tensor]
    targets: Sequence[Tensor]
    groups: Mapping[int, GroupUse]


@dataclass(frozen=True)
class Staged:
    parts: Sequence[Part]
    requests: Requests  # the distinct keys, with their owners as peers
    rows: Layout
    grads: Layout


@dataclass(frozen=True)
class _GroupKeys:
    """A whole batch's keys in one group of tables."""

    lookups: Sequence[int]
    bags: Sequence[Sequence[Lists]]  # by micro-batch, then by lookup
    distinct: Ints
    key_of_use: Sequence[Ints]  # by micro-batch: places in `distinct`


def stage(columns: Columns, spec: Spec, needs: Pass, placement: Placement, plan: Plan) -> Staged:
    shared = [
        placement.unique_keys(x.table, columns.view(x.ids)) for x in needs.lookups if plan.cluster
    ]
    order, cuts = split(columns.samples, spec.sample_group, plan.micro_batches, shared)
    ordered = columns if order is None else columns.take(order)
    places = np.arange(columns.samples) if order is None else order
    shares = [ordered.between(first, stop) for first, stop in pairwise(cuts)]

    by_group: dict[int, list[int]] = {}
    for place, lookup in enumerate(needs.lookups):
        by_group.setdefault(placement.group_of[lookup.table], []).append(place)
    keys = {g: _group_keys(shares, needs, by_group[g], placement) for g in sorted(by_group)}
    requests = Requests.joined([_requests(g, found, placement) for g, found in keys.items()])
    rows, grads = requests.layouts(placement, plan.micro_batches)

    firsts = starts_of(np.array([len(found.distinct) for found in keys.values()], np.int64))
    parts = [
        _part(
            share,
            places[cuts[number] : cuts[number + 1]],
            spec,
            needs,
            {
                group: _use(found, number, rows.offsets[first:], grads.offsets[first:])
                for (group, found), first in zip(keys.items(), firsts, strict=False)
            },
        )
        for number, share in enumerate(shares)
    ]
    return Staged(parts, requests, rows, grads)


def _group_keys(
    shares: Sequence[Columns], needs: Pass, lookups: Sequence[int], placement: Placement
) -> _GroupKeys:
    bags = [[_bags(share, needs.lookups[x], placement) for x in lookups] for share in shares]
    distinct, key_of_use = deduplicate(joined(lists.values for part in bags for lists in part))
    cuts = np.cumsum([sum(len(lists.values) for lists in part) for part in bags])
    return _GroupKeys(lookups, bags, distinct.keys, np.split(key_of_use, cuts[:-1]))


def _bags(share: Columns, lookup: Lookup, placement: Placement) -> Lists:
    lists = share.view(lookup.ids)
    lengths = lists.lengths if lookup.pooled else np.ones(len(lists.values), np.int64)
    return Lists(placement.keys(lookup.table, lists.values), lengths)


def _requests(group: int, found: _GroupKeys, placement: Placement) -> Requests:
    count = len(found.distinct)
    first, last = np.empty(count, np.int64), np.empty(count, np.int64)
    for number, used in enumerate(found.key_of_use):
        last[used] = number
    for number, used in reversed(list(enumerate(found.key_of_use))):
        first[used] = number
    owners, local_rows = placement.locate(found.distinct)
    return Requests(owners, np.full(count, group), local_rows, first, last)


def _use(found: _GroupKeys, number: int, row_offsets: Ints, gradient_offsets: Ints) -> GroupUse:
    key_of_use = found.key_of_use[number]
    lengths = joined(lists.lengths for lists in found.bags[number])
    bag_of_use = np.repeat(np.arange(len(lengths)), lengths)
    bags_by_key, starts = collect(key_of_use, bag_of_use, len(found.distinct))
    used = np.flatnonzero(starts[1:] != starts[:-1])
    return GroupUse(
        found.lookups,
        [len(lists.lengths) for lists in found.bags[number]],
        Segments(torch.from_numpy(row_offsets[key_of_use]), torch.from_numpy(starts_of(lengths))),
        Segments(
            torch.from_numpy(bags_by_key), torch.from_numpy(np.append(starts[used], starts[-1]))
        ),
        torch.from_numpy(gradient_offsets[used]),
    )


def _part(
    share: Columns, places: Ints, spec: Spec, needs: Pass, groups: Mapping[int, GroupUse]
) -> Part:
    listed = (declared.name for declared in spec.inputs_of(needs) if declared.kind == "ids")
    return Part(
        torch.from_numpy(places),
        {name: torch.from_numpy(column) for name, column in share.floats.items()},
        {name: torch.from_numpy(share.lists[name].lengths) for name in listed},
        [torch.from_numpy(_classes(share, target.ids)) for target in needs.targets],
        groups,
    )


def _classes(share: Columns, ids: Ids) -> Ints:
    lists = share.view(ids)
    if not ids.last:
        return lists.values
    classes = np.zeros(share.samples, np.int64)  # the dense graph masks those with an empty list
    classes[lists.lengths > 0] = lists.values
    return classes
