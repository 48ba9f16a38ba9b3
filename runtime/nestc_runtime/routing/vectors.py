"""The vectors that a rank wants of the owners of one group, so that it can add up its bags.

A vector is a distinct row or, if the group sends sums, one owner's part of one bag. It travels
once: before the first micro-batch that uses it, and its gradient after the last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, where

from nestc_runtime.core.indexing.backend import IndexBackend, index_kernel
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.routing.keys import Bags
from nestc_runtime.tables.placement import Placement


@dataclass(frozen=True)
class Wanted:
    """Vectors in the order of their requests: by owner, and then by first micro-batch.

    On a device they are followed by padding, since only `counts` says how many there are.
    """

    bags: Bags
    terms: Jagged  # for each bag, the vectors that it is the sum of
    rows: Tensor | Jagged  # each vector's row in its owner's shard, or the rows of its sum
    last: Tensor | None  # each vector's last micro-batch, if there are several
    counts: Tensor  # [ranks, ...]: see `requests.Counts`


class _Vectors(NamedTuple):
    """In any order. The owner of padding is the number of ranks."""

    owners: Tensor
    rows: Tensor | Jagged
    terms: Jagged
    first: Tensor | None = None
    last: Tensor | None = None


def wanted_for(bags: Bags, group: int, placement: Placement, backend: IndexBackend) -> Wanted:
    ranks, micro_batches = placement.ranks, len(bags.sizes)
    find = _sums if placement.groups[group].send == "sums" else _distinct_rows
    vectors = find(bags, group, placement, backend)

    def by_owner_and(micro_batch: Tensor | None) -> tuple[Tensor, Tensor]:
        labels, pieces = vectors.owners, ranks * micro_batches
        if micro_batch is not None:
            labels = torch.add(micro_batch, labels, alpha=micro_batches).clamp_(max=pieces)
        return backend.counting_sort(labels, pieces)

    order, starts = by_owner_and(vectors.first)
    edges, last = [starts], None
    if vectors.last is not None:
        edges.append(by_owner_and(vectors.last)[1])
        last = vectors.last.index_select(0, order)
    rows: Tensor | Jagged
    if isinstance(vectors.rows, Jagged):
        rows = vectors.rows.take(order, backend, total=len(bags.keys.values))
        edges.append(rows.starts.index_select(0, starts[::micro_batches]))
    else:
        rows = vectors.rows.index_select(0, order)
    places = torch.empty_like(order).index_copy_(0, order, backend.arange(len(order)))
    terms = Jagged(places.index_select(0, vectors.terms.values), vectors.terms.starts)
    counts = torch.cat([each.diff().view(ranks, -1) for each in edges], dim=1)
    return Wanted(bags, terms, rows, last, counts)


def _distinct_rows(bags: Bags, group: int, placement: Placement, backend: IndexBackend) -> _Vectors:
    distinct = backend.distinct(bags.keys.values)
    owners, rows = placement.locate(group, distinct.keys, backend)
    owners.masked_fill_(backend.arange(len(owners)) > distinct.last_place, placement.ranks)
    vectors = _Vectors(owners, rows, Jagged(distinct.inverse, bags.keys.starts))
    if len(bags.sizes) == 1:
        return vectors
    used = list(enumerate(distinct.inverse.tensor_split(bags.key_cuts[1:-1].tolist())))
    first, last = torch.full_like(owners, len(used) - 1), torch.zeros_like(owners)
    for number, places in used[1:]:
        last.index_fill_(0, places, number)
    for number, places in reversed(used[:-1]):
        first.index_fill_(0, places, number)
    return vectors._replace(first=first, last=last)


def _sums(bags: Bags, group: int, placement: Placement, backend: IndexBackend) -> _Vectors:
    (keys, starts), count, ranks = bags.keys, bags.keys.size, placement.ranks
    owners, rows = placement.locate(group, keys, backend)
    bag_of_sum = backend.arange(count)
    is_spread = placement.groups[group].shard == "rows" and len(placement.copy_ranks) > 1
    if is_spread or not len(keys):  # a bag may have several owners
        pairs = backend.distinct(owners.add(backend.segment_ids(starts, len(keys)), alpha=ranks))
        order, starts = pairs.occurrences()
        owners, rows = owners.index_select(0, order), rows.index_select(0, order)
        bag_of_sum = pairs.keys[: count * ranks] // ranks
        starts = starts[: len(bag_of_sum) + 1]
    owner, bag = torch.empty_like(bag_of_sum), torch.empty_like(bag_of_sum)
    backend.run(_describe_sums, len(bag), starts, owners, bag_of_sum, ranks, count, owner, bag)
    vectors = _Vectors(owner, Jagged(rows, starts), Jagged(*backend.counting_sort(bag, count)))
    if len(bags.sizes) == 1:
        return vectors
    (cuts,) = backend.upload([torch.from_numpy(bags.cuts)])
    micro_batch = backend.segment_ids(cuts, count + 1).index_select(0, bag)
    return vectors._replace(first=micro_batch, last=micro_batch)


@index_kernel
def _describe_sums(
    i: Tensor,
    starts: Tensor,
    owner_of_key: Tensor,
    bag_of_sum: Tensor,
    no_owner: int,
    no_bag: int,
    owners: Tensor,
    bags: Tensor,
) -> None:
    """A sum of no rows is padding."""
    is_real = starts[i] < starts[i + 1]
    owners[i] = where(is_real, owner_of_key[where(is_real, starts[i], 0)], no_owner)
    bags[i] = where(is_real, bag_of_sum[i], no_bag)
