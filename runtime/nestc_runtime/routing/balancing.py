"""What each sample costs, and how to even that out. No choice here changes the result."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.spec import Cost

Costs = NDArray[np.float64]


def costs_of(columns: Columns, terms: Sequence[Cost]) -> Costs:
    """Each sample's. With no terms, all cost the same."""
    costs = np.ones(columns.samples)
    for term in terms:
        tokens = 1.0 if term.tokens is None else columns.lengths(term.tokens).double().numpy()
        met = tokens if term.against is None else columns.lengths(term.against).numpy()
        costs += tokens * (term.each + met * term.squared)
    return costs


def by_run(costs: Costs, run: int) -> Costs:
    """The total of each run of that many consecutive samples."""
    return np.add.reduceat(costs, np.arange(0, len(costs), run))


def assign_by_cost(costs: Costs, run: int, bins: int) -> Ints:
    """Each sample's bin. Runs stay whole, and the costliest left goes to the lightest bin.

    This is Graham's longest-first rule: no bin ends more than one run above the mean.
    """
    runs = by_run(costs, run)
    bin_of_run = _to_the_lightest(runs, np.argsort(-runs, kind="stable"), bins)
    return bin_of_run[np.arange(len(costs)) // run]


def even_cuts(costs: Costs, parts: int) -> Ints:
    """Where to cut these, in their order, into parts of nearly equal cost."""
    middles = np.cumsum(costs) - costs / 2
    inner = np.searchsorted(middles, np.arange(1, parts) * costs.sum() / parts)
    return np.concatenate([[0], inner, [len(costs)]])


@host_kernel
def _to_the_lightest(costs: Costs, order: Ints, bins: int) -> Ints:
    assigned = np.empty(len(costs), np.int64)
    loads = [(0.0, lightest) for lightest in range(bins)]
    for item in order:
        load, lightest = loads[0]
        assigned[item] = lightest
        heapq.heapreplace(loads, (load + costs[item], lightest))
    return assigned
