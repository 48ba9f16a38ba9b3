"""The twin, in plain numpy, of the trainer's kernel of this name."""

import numpy as np

from ..._runtime.arrays import Ints, starts_of


def slices(values: Ints, firsts: Ints, lengths: Ints) -> Ints:
    """Those runs of the values, end to end."""
    starts = starts_of(lengths)
    return values.take(np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1]))
