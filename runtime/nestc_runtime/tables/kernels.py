"""The contract that a package's host kernels and Triton kernels both keep.

Tensors are contiguous, values float32 and indices int64; any of them may be empty. Only `weights`
may have 16 bits: they are widened when read, and rounded by `update`. A `flat`
tensor holds rows of every width, each at an element `offset` that is a multiple of 4 whenever the
row's width is. No kernel writes one row twice.

`starts` cuts items into lists: list i is `starts[i]:starts[i + 1]`. It may begin above 0 and end
before the items do, and the items outside it may hold anything. The order of a sum depends on its
list alone, so the same input gives the same bits.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from nestc_runtime.core.jagged import Jagged


class Rows(NamedTuple):
    """Rows of one group, with their optimizer state."""

    weights: Tensor  # [rows, dim], of Group.dtype
    state: Tensor  # [rows, Group.state_width]


class GroupKernels(Protocol):
    """Kernels specialized to one group. A module's `KERNELS` follows `Spec.groups`."""

    def copy(self, source: Rows, index: Tensor, target: Rows, target_index: Tensor) -> None:
        """`target[target_index[i]] = source[index[i]]`: retrieve, sync and write-back."""

    def gather(self, weights: Tensor, index: Tensor, flat: Tensor, offsets: Tensor) -> None:
        """`flat[offsets[i]] = weights[index[i]]`."""

    def gather_sums(self, weights: Tensor, lists: Jagged, flat: Tensor, offsets: Tensor) -> None:
        """`flat[offsets[i]]` becomes the sum of the rows of `weights` that list i names."""

    def pool(self, flat: Tensor, bags: Jagged, out: Tensor) -> None:
        """`out[i]` becomes the sum of the rows at the offsets in bag i; zeros if it has none."""

    def reduce(self, gradients: Tensor, uses: Jagged, flat: Tensor, offsets: Tensor) -> None:
        """`flat[offsets[i]]` grows by the sum of the rows of `gradients` that list i names.

        The target of an empty list is neither read nor written, so its offset may be anything.
        """

    def squared_norms(self, flat: Tensor, arrivals: Jagged, out: Tensor) -> None:
        """`out[i]` becomes the squared norm of the sum of the rows at the offsets in list i."""

    def update(
        self,
        rows: Rows,
        index: Tensor,
        flat: Tensor,
        arrivals: Jagged,
        scale: Tensor,
        lr: float,
        step: int,
        keys: Tensor | None = None,
    ) -> None:
        """Applies the optimizer to `rows[index[i]]`, whose gradient is `scale[0]` times sum i.

        An entry whose `index[i]` is negative is skipped, and its list may hold anything.
        `step` counts from 1. With stochastic rounding, each entry has a random key. A weight's
        draw is the top bits of the key's upper half plus its lower half times the column, in 32
        bits, so draws are uniform and pairwise independent. It is added below the last bit that
        the table keeps, and the sum is cut off there.
        """
