"""The contract that a package's fused kernels keep, on the host and in Triton alike.

A kernel module's `FUSED` holds each kernel under its name, and its gradient under `NAME_backward`.
The host's take numpy arrays, and Triton's tensors. All are contiguous, and `count` is positive.

A formula works on the rows of `count` lists, list i being `starts[i]:starts[i + 1]`:

    NAME(count, starts, *operands, out)
    NAME_backward(count, starts, *operands, out, out_gradient, *gradients)

Whatever has a row for each list is added to: a pooled `out`, and the gradients of `lists` and
`bias` operands. All else is overwritten. Sums run in a fixed order, with no atomic additions.

Under autocast a `product` and its gradient are in bfloat16, and so are `out` and its gradient if
the formula `rounds`. All else is float32, as is the arithmetic. Where the width is a multiple of 4,
arrays of such rows begin on a boundary of 16 bytes.

Pairs work on `count` samples, whose vectors come in blocks `[vectors, count, width]`:

    NAME(count, *blocks, out)
    NAME_backward(count, *blocks, out_gradient, *gradients)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "product",  # the matrix product before the kernel, whose gradient may take its place
    "bias",  # one row for all
    "rows",  # a row for each, perhaps of one float
    "fixed",  # the same, with no gradient
    "lists",  # a row for each list
    "gathered",  # two arrays: the received rows, and each row's offset in them
]


def rounds(roles: Sequence[Role], pooled: bool) -> bool:
    """As in torch, a result has 16 bits if it comes from a linear layer and nothing else."""
    return tuple(roles) == ("product", "bias") and not pooled


@dataclass(frozen=True)
class Kernel:
    """What the runtime must know of a formula."""

    name: str
    width: int
    roles: tuple[Role, ...]
    pooled: bool = False
    overwrites: bool = False  # `out` may be the product
