"""The one kernel under `Lists`. An exported model has `export/slices.py` in its place."""

import numpy as np

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jit import host_kernel


@host_kernel
def slices(values: Ints, firsts: Ints, lengths: Ints) -> Ints:
    """Those runs of the values, end to end."""
    taken, done = np.empty(lengths.sum(), values.dtype), 0
    for number in range(len(firsts)):
        for place in range(firsts[number], firsts[number] + lengths[number]):
            taken[np.uint64(done)] = values[np.uint64(place)]
            done += 1
    return taken
