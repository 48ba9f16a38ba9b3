"""Which samples go into which micro-batch. No choice here changes the result."""

from collections.abc import Sequence

import numpy as np
import torch

from nestc_runtime.core.arrays import Ints, joined, starts_of
from nestc_runtime.core.indexing.host import HOST
from nestc_runtime.core.indexing.keys import deduplicate
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.routing.balancing import Costs, assign_by_cost, by_run, even_cuts


def split(
    samples: int,
    run: int,
    micro_batches: int,
    keys: Sequence[Jagged] = (),
    costs: Costs | None = None,
) -> tuple[Ints | None, Ints]:
    """An order of the samples, None for their own, and the places at which to cut it.

    Runs of `run` consecutive samples stay whole. Given `keys`, runs that share one are neighbours.
    Given the samples' `costs`, the parts are even in cost, and otherwise in runs.
    """
    runs = -(-samples // run)
    cuts = -(-np.arange(micro_batches + 1) * runs // micro_batches)
    if micro_batches == 1 or (not keys and costs is None):
        return None, np.minimum(cuts * run, samples)
    if not keys and costs is not None:
        parts = assign_by_cost(costs, run, micro_batches)
        return np.argsort(parts, kind="stable"), starts_of(np.bincount(parts, None, micro_batches))
    order = _by_shared_key(keys, run, runs)
    if costs is not None:
        cuts = even_cuts(by_run(costs, run)[order], micro_batches)
    lengths = np.minimum(run, samples - np.arange(runs) * run)
    whole = Jagged.from_lengths(torch.arange(samples), torch.from_numpy(lengths))
    ordered = whole.take(torch.from_numpy(order), HOST)
    return ordered.values.numpy(), ordered.starts.numpy()[cuts]


def _by_shared_key(keys: Sequence[Jagged], run: int, runs: int) -> Ints:
    """Sorts runs by the rarest key that they share: a popular one is in every micro-batch anyway.

    Those that share nothing bring the most rows, and go in the middle, where exchanges are hidden.
    """
    distinct, key_of_use = deduplicate(joined(lists.values.numpy() for lists in keys))
    run_of_use = joined(np.repeat(np.arange(x.size) // run, x.lengths.numpy()) for x in keys)
    uses = np.bincount(key_of_use)[key_of_use]
    nothing = np.iinfo(np.int64).max
    rarity = np.where(uses > 1, uses * len(distinct.keys) + key_of_use, nothing)
    label = np.full(runs, nothing)
    np.minimum.at(label, run_of_use, rarity)
    order = np.argsort(label, kind="stable")
    sharing, alone = np.split(order, [np.count_nonzero(label != nothing)])
    middle = (
        np.searchsorted(label[sharing], label[sharing[len(sharing) // 2]]) if len(sharing) else 0
    )
    return joined((sharing[:middle], alone, sharing[middle:]))
