"""The contract that a package's attention kernels keep.

Each list is cut into tiles of `rows` tokens. A program owns one tile of a result and walks over
the others of its list, so nothing is padded, no matrix of scores leaves the chip, and no sum is
atomic: the same input gives the same bits. The backward pass computes the scores again.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from nestc_runtime.spec import Precision


class AttentionKernels(Protocol):
    """`operands` are `tiles, qkv, by_distance`, then `by_gap, times` if timed, then `1 / n`.

    Softmax has no `by_distance`, and `dim ** -0.5` in place of `1 / n`. After that come `log_sums`,
    which its forward pass writes, and for its backward pass `deltas`: the dot products of `out`
    with its gradient. Both are `[tokens, heads]`.

    A row of `tiles` is a list's first token, its length, and the tile's first position in it.
    `qkv` is `[tokens, 3, heads, dim]`. All tensors are contiguous, and results are overwritten.
    At the precision `bf16`, that is the type of `qkv`, `out` and their gradients. All other floats
    are float32.
    """

    @property
    def rows(self) -> int: ...

    @property
    def precision(self) -> Precision: ...

    def forward(self, operands: Sequence[Tensor | float], out: Tensor) -> None:
        """`out` becomes what `attend` gives."""

    def backward(
        self,
        operands: Sequence[Tensor | float],
        out_gradient: Tensor,
        qkv_gradient: Tensor,
        sums: Sequence[Tensor],
    ) -> None:
        """`sums` has each tile's share of each bias's gradient.

        That of `by_distance` is `[tiles, 2 * rows]`, for the distances from `rows` less than the
        tile's first position. That of `by_gap` is `[tiles, GAP_BUCKETS]`.
        """


class PastKernels(AttentionKernels, Protocol):
    """Those of a block that has candidates."""

    def after_past(self, operands: Sequence[Tensor | float], out: Tensor) -> None:
        """As `forward`, for one list that comes after a history whose keys and values are cached.

        After the scale come `keys_values`, which are `[2, heads, capacity, dim]`, their `times` if
        timed, how many are filled, the capacity, and `causal`. That is 1 for new events, and 0 for
        candidates, each of which is the one token after the history.
        """


KernelsByShape = Mapping[tuple[str, bool, int, int], AttentionKernels]
"""A Triton module's `ATTENTION`: by kind, whether it is timed, heads, and a head's width."""
