"""The contract that a package's kernels for sampled softmax keep.

Each query meets its own few rows of a pool of keys. The kernels read those where they lie, so
nothing holds queries x picks x width floats. Tensors are contiguous, values float32 and indices
int64. Results are overwritten, and sums run in a fixed order.
"""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class PickKernels(Protocol):
    def products(self, queries: Tensor, keys: Tensor, picks: Tensor, out: Tensor) -> None:
        """`out[i, j]` becomes the dot product of `queries[i]` and `keys[picks[i, j]]`."""

    def weighted_sums(
        self, values: Tensor, lists: tuple[Tensor, Tensor], weights: Tensor, out: Tensor
    ) -> None:
        """`out[i]` becomes the sum of `weights[j] * values[items[j]]` over the j of list i.

        `lists` is the items, and where each list starts among them.
        """


KernelsByWidth = Mapping[int, PickKernels]
"""A Triton module's `PICKS`."""
