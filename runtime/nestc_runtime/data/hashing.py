"""The rows of a `hash` input, for those who prepare data themselves."""

import numpy as np
from numpy.typing import ArrayLike

from nestc_runtime.core import hashing
from nestc_runtime.core.arrays import Ints


def bucket(keys: ArrayLike, n: int) -> Ints:
    """Maps each key into 0..n-1: the first output of SplitMix64 seeded with it, modulo n."""
    rows: Ints = hashing.bucket(np.asarray(keys).astype(np.int64), n)
    return rows
