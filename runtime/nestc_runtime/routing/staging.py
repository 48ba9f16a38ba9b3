"""Cuts a batch into micro-batches, and works out which rows each needs and where they will lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.keys import counting_sort
from nestc_runtime.plan import Plan
from nestc_runtime.routing.balancing import costs_of
from nestc_runtime.routing.clustering import split
from nestc_runtime.routing.requests import Requests
from nestc_runtime.routing.vectors import vectors_for
from nestc_runtime.spec import Lookup, Pass, Spec
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.placement import Placement


class GroupUse(NamedTuple):
    """One micro-batch's lookups in one group of tables. Each is the sum of a bag of vectors."""

    lookups: Sequence[int]  # their places in `Pass.lookups`
    sizes: Sequence[int]  # how many bags each has
    bags: Segments  # each bag's vectors, as places in `Staged.requests`
    uses: Segments  # the bags that hold each distinct vector
    vectors: Tensor  # those distinct vectors, likewise as places


@dataclass(frozen=True)
class Part:
    """One micro-batch, before its rows arrive."""

    samples: Tensor  # their places in the global batch, counted from this rank's first
    floats: Mapping[str, Tensor]
    lengths: Mapping[str, Tensor]
    targets: Sequence[Tensor]
    groups: Mapping[int, GroupUse]
    host_samples: Ints
    host_lengths: Mapping[str, Ints]

    def laid_out(self, in_rows: Tensor, in_grads: Tensor) -> Self:
        """With offsets in `rows` and `grads`, as kernels take them, for places among requests."""
        groups = {
            group: use._replace(
                bags=use.bags._replace(items=in_rows.index_select(0, use.bags.items)),
                vectors=in_grads.index_select(0, use.vectors),
            )
            for group, use in self.groups.items()
        }
        return replace(self, groups=groups)


@dataclass(frozen=True)
class Staged:
    parts: Sequence[Part]
    requests: Requests  # with the owners as peers


@dataclass(frozen=True)
class _GroupBags:
    """A whole batch's lookups in one group of tables."""

    lookups: Sequence[int]
    sizes: Sequence[Sequence[int]]  # by micro-batch, then by lookup: how many bags
    bags: Sequence[Lists]  # by micro-batch: places in `requests`
    requests: Requests


def stage(
    columns: Columns, places: Ints, spec: Spec, needs: Pass, placement: Placement, plan: Plan
) -> Staged:
    shared = [
        placement.unique_keys(x.table, columns.view(x.ids)) for x in needs.lookups if plan.cluster
    ]
    costs = costs_of(columns, needs.costs) if plan.balances else None
    order, cuts = split(columns.samples, spec.sample_group, plan.micro_batches, shared, costs)
    ordered = columns if order is None else columns.take(order)
    places = places if order is None else places[order]
    shares = [ordered.between(first, stop) for first, stop in pairwise(cuts)]

    by_group: dict[int, list[int]] = {}
    for place, lookup in enumerate(needs.lookups):
        by_group.setdefault(placement.group_of[lookup.table], []).append(place)
    found = {g: _group_bags(shares, needs, g, by_group[g], placement) for g in sorted(by_group)}
    requests = Requests.joined([bags.requests for bags in found.values()])

    firsts = starts_of(np.array([len(bags.requests.peers) for bags in found.values()], np.int64))
    parts = [
        _part(
            share,
            places[cuts[number] : cuts[number + 1]],
            spec,
            needs,
            {
                group: _use(bags, number, first)
                for (group, bags), first in zip(found.items(), firsts, strict=False)
            },
        )
        for number, share in enumerate(shares)
    ]
    return Staged(parts, requests)


def _group_bags(
    shares: Sequence[Columns], needs: Pass, group: int, lookups: Sequence[int], placement: Placement
) -> _GroupBags:
    keys = [[_bags(share, needs.lookups[x], placement) for x in lookups] for share in shares]
    sizes = [[len(lists.lengths) for lists in part] for part in keys]
    vectors = vectors_for(Lists.joined([x for part in keys for x in part]), group, placement)
    cuts = starts_of(np.array(sizes).sum(axis=1))
    bags = [vectors.bags.between(first, stop) for first, stop in pairwise(cuts)]
    first, last = np.empty_like(vectors.owners), np.empty_like(vectors.owners)
    for number, used in enumerate(bags):
        last[used.values] = number
    for number, used in reversed(list(enumerate(bags))):
        first[used.values] = number
    requests = Requests(vectors.owners, np.full_like(first, group), first, last, vectors.rows)
    return _GroupBags(lookups, sizes, bags, requests)


def _bags(share: Columns, lookup: Lookup, placement: Placement) -> Lists:
    lists = share.view(lookup.ids)
    lengths = lists.lengths if lookup.pooled else np.ones(len(lists.values), np.int64)
    return Lists(placement.keys(lookup.table, lists.values), lengths)


def _use(found: _GroupBags, number: int, first_request: int) -> GroupUse:
    bags = found.bags[number]
    bag_of_use = np.repeat(np.arange(len(bags.lengths)), bags.lengths)
    bags_by_key, starts = counting_sort(bags.values, bag_of_use, len(found.requests.peers))
    used = np.flatnonzero(starts[1:] != starts[:-1])
    return GroupUse(
        found.lookups,
        found.sizes[number],
        Segments(torch.from_numpy(bags.values + first_request), torch.from_numpy(bags.starts)),
        Segments(
            torch.from_numpy(bags_by_key), torch.from_numpy(np.append(starts[used], starts[-1]))
        ),
        torch.from_numpy(used + first_request),
    )


def _part(
    share: Columns, places: Ints, spec: Spec, needs: Pass, groups: Mapping[int, GroupUse]
) -> Part:
    listed = (declared.name for declared in spec.inputs_of(needs) if declared.kind == "ids")
    return Part(
        torch.from_numpy(places),
        {name: torch.from_numpy(column) for name, column in share.floats.items()},
        {name: torch.from_numpy(share.lists[name].lengths) for name in listed},
        [torch.from_numpy(share.classes(target.ids)) for target in needs.targets],
        groups,
        places,
        {name: lists.lengths for name, lists in share.lists.items()},
    )
