"""From the ids that a batch looks up in one group of tables, to bags of that group's keys."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, where

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.indexing.backend import ABSENT, index_kernel
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.spec import Lookup
from nestc_runtime.tables.placement import Placement

_NO_BOUND = 0


@dataclass(frozen=True)
class Bags:
    """A pooled lookup has a bag for each sample, and any other a bag for each id.

    They lie by micro-batch, and then by lookup.
    """

    keys: Jagged  # an id that is out of range has the key `ABSENT`
    sizes: Ints  # [micro-batches, lookups]: how many bags
    key_cuts: Ints  # where each micro-batch's keys begin
    most_ids: int  # that any one table is asked for

    @property
    def cuts(self) -> Ints:
        """Where each micro-batch's bags begin."""
        return starts_of(self.sizes.sum(1))


def bags_of(
    micro_batches: Sequence[Columns], lookups: Sequence[Lookup], placement: Placement
) -> Bags:
    """A run is one lookup in one micro-batch. The launches are the same for any number of them."""
    backend = micro_batches[0].backend
    runs = [(x, columns.view(x.ids)) for columns in micro_batches for x in lookups]
    pooled = [lists.starts for lookup, lists in runs if lookup.pooled]
    described = [
        (lists.values.numel(), lists.size, lookup.pooled, *placement.keying(lookup.table))
        for lookup, lists in runs
    ]
    counts, samples, is_pooled, strides, bases = np.array(described, np.int64).T
    sizes = np.where(is_pooled, samples, counts)
    sources = np.where(is_pooled, starts_of((samples + 1) * is_pooled)[:-1], ABSENT)
    bounds = [placement.rows[lookup.table] or _NO_BOUND for lookup, _ in runs]
    key_edges, bag_edges = starts_of(counts), starts_of(sizes)
    tables = key_edges, bag_edges, np.append(sources, ABSENT), strides, bases, bounds
    uploaded = backend.upload_joined([torch.from_numpy(np.concatenate([*tables, [0]])), *pooled])
    cuts = list(accumulate(map(len, tables)))
    first_keys, first_bags, source, *keying, list_starts = uploaded.tensor_split(cuts)
    keys, starts = torch.cat([lists.values for _, lists in runs]), backend.empty(bag_edges[-1] + 1)
    backend.run(_to_keys, len(keys), keys, backend.segment_ids(first_keys, len(keys)), *keying)
    run_of_bag = backend.segment_ids(first_bags, len(starts))
    backend.run(
        _start_bags, len(starts), run_of_bag, first_bags, first_keys, source, list_starts, starts
    )
    asked: Counter[str] = Counter()
    for (lookup, _), count in zip(runs, counts.tolist(), strict=True):
        asked[lookup.table] += count
    key_cuts, most_ids = key_edges[:: len(lookups)], max(asked.values())
    return Bags(Jagged(keys, starts), sizes.reshape(-1, len(lookups)), key_cuts, most_ids)


@index_kernel
def _to_keys(
    i: Tensor, ids: Tensor, runs: Tensor, strides: Tensor, bases: Tensor, bounds: Tensor
) -> None:
    run = runs[i]
    is_wrong = (bounds[run] != _NO_BOUND) & ((ids[i] < 0) | (ids[i] >= bounds[run]))
    ids[i] = where(is_wrong, ABSENT, ids[i] * strides[run] + bases[run])


@index_kernel
def _start_bags(
    i: Tensor,
    runs: Tensor,
    first_bags: Tensor,
    first_keys: Tensor,
    sources: Tensor,
    list_starts: Tensor,
    starts: Tensor,
) -> None:
    """A pooled run's own starts lie in `list_starts`, from one past its source."""
    run = runs[i]
    bag = i - first_bags[run]
    is_pooled = sources[run] != ABSENT
    own_start = list_starts[where(is_pooled, 1 + sources[run] + bag, 0)]
    starts[i] = first_keys[run] + where(is_pooled, own_start, bag)
