"""Cuts a batch into micro-batches, and works out which vectors it wants of which owners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.indexing.backend import IndexBackend
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.plan import Plan
from nestc_runtime.routing.balancing import costs_of
from nestc_runtime.routing.clustering import split
from nestc_runtime.routing.keys import bags_of
from nestc_runtime.routing.vectors import Wanted, wanted_for
from nestc_runtime.spec import Lookup, Pass, Spec
from nestc_runtime.tables.placement import Placement


@dataclass(frozen=True)
class Part:
    """One micro-batch, apart from its lookups."""

    samples: Tensor  # their places in the global batch, counted from this rank's first
    columns: Columns
    targets: Sequence[Tensor]


@dataclass(frozen=True)
class Staged:
    parts: Sequence[Part]
    lookups: Mapping[int, Sequence[int]]  # by group: their places in `Pass.lookups`
    wanted: Mapping[int, Wanted]  # by group
    id_check: Tensor  # one element, which is negative if an id is out of range


def stage(
    columns: Columns,
    places: Tensor,
    spec: Spec,
    needs: Pass,
    placement: Placement,
    plan: Plan,
    backend: IndexBackend,
) -> Staged:
    """The ids may be on the host still, and must be if the plan clusters them."""
    shared = [_shared_keys(columns, x, placement) for x in needs.lookups if plan.cluster]
    costs = costs_of(columns, needs.costs) if plan.balances else None
    filled = plan.micro_batches
    if columns.nested is not None:  # a user's `squeeze()` or batch norm fails on a single sample
        filled, costs = min(filled, max(columns.samples // 2, 1)), None
    order, cuts = split(columns.samples, spec.sample_group, filled, shared, costs)
    edges = cuts.tolist() + [columns.samples] * (plan.micro_batches - filled)
    if order is not None:
        columns, places = columns.take(torch.from_numpy(order)), places[order]
    columns = columns.to(backend)
    parts = []
    for first, stop in pairwise(edges):
        own = columns.between(first, stop)
        parts.append(Part(places[first:stop], own, [own.target(x) for x in needs.targets]))
    lookups: dict[int, list[int]] = {}
    for place, lookup in enumerate(needs.lookups):
        lookups.setdefault(placement.group_of[lookup.table], []).append(place)
    wanted = {}
    for group, members in sorted(lookups.items()):
        bags = bags_of([x.columns for x in parts], [needs.lookups[x] for x in members], placement)
        wanted[group] = wanted_for(bags, group, placement, backend)
    return Staged(parts, lookups, wanted, _id_check(parts, wanted, spec, needs, backend))


def _shared_keys(columns: Columns, lookup: Lookup, placement: Placement) -> Jagged:
    """Keys that differ between groups too."""
    ids, starts = columns.view(lookup.ids)
    keys = placement.keys(lookup.table, ids) * len(placement.groups)
    return Jagged(keys + placement.group_of[lookup.table], starts)


def _id_check(
    parts: Sequence[Part],
    wanted: Mapping[int, Wanted],
    spec: Spec,
    needs: Pass,
    backend: IndexBackend,
) -> Tensor:
    margins = [x.bags.keys.values for g, x in wanted.items() if spec.groups[g].tables[0].rows]
    for part in parts:
        for target, ids in zip(needs.targets, part.targets, strict=True):
            margins += [ids, target.classes - 1 - ids] if target.classes else []
    lowest = [margin.amin(0, keepdim=True) for margin in margins if len(margin)]
    if len(lowest) > 1:
        lowest = [torch.cat(lowest).amin(0, keepdim=True)]
    return lowest[0].sign() if lowest else backend.arange(1)
