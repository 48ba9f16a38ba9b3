"""From the key of a `hash` input to its row. The values are part of the checkpoint format."""

import numpy as np
from numpy.typing import NDArray


def bucket(keys: NDArray[np.int64], n: int) -> NDArray[np.int64]:
    """Maps each key into 0..n-1: the first output of SplitMix64 seeded with it, modulo n."""
    return (mix(keys) % np.uint64(n)).view(np.int64)


def mix(keys: NDArray[np.int64] | NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = keys.astype(np.uint64)
    mixed += np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed
