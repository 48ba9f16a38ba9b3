"""Runs the kernels of a package from before there were versions under today's contracts.

Their table kernels expect lists that cover their items exactly, and skip no entry. So what they
must not see is taken out first, which waits for the device. Compiling the program again removes
that cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.attention_kernels import AttentionKernels
from nestc_runtime.spec import Precision
from nestc_runtime.tables.kernels import GroupKernels, Rows


@dataclass(frozen=True)
class CompactingKernels:
    kernels: GroupKernels

    def copy(self, source: Rows, index: Tensor, target: Rows, target_index: Tensor) -> None:
        self.kernels.copy(source, index, target, target_index)

    def gather(self, weights: Tensor, index: Tensor, flat: Tensor, offsets: Tensor) -> None:
        self.kernels.gather(weights, index, flat, offsets)

    def gather_sums(self, weights: Tensor, lists: Jagged, flat: Tensor, offsets: Tensor) -> None:
        self.kernels.gather_sums(weights, _trimmed(lists), flat, offsets)

    def pool(self, flat: Tensor, bags: Jagged, out: Tensor) -> None:
        self.kernels.pool(flat, _trimmed(bags), out)

    def reduce(self, gradients: Tensor, uses: Jagged, flat: Tensor, offsets: Tensor) -> None:
        used = uses.starts.diff() > 0
        self.kernels.reduce(gradients, _selected(uses, used), flat, offsets[used])

    def squared_norms(self, flat: Tensor, arrivals: Jagged, out: Tensor) -> None:
        self.kernels.squared_norms(flat, _trimmed(arrivals), out)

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
        wanted = index >= 0
        self.kernels.update(rows, index[wanted], flat, _selected(arrivals, wanted), scale, lr, step)


@dataclass(frozen=True)
class Float32Attention:
    """Attention kernels that have one precision, and do not name it."""

    kernels: AttentionKernels
    precision: Precision = "fp32"

    @property
    def rows(self) -> int:
        return self.kernels.rows

    def forward(self, operands: Sequence[Tensor | float], out: Tensor) -> None:
        self.kernels.forward(operands, out)

    def backward(
        self,
        operands: Sequence[Tensor | float],
        out_gradient: Tensor,
        qkv_gradient: Tensor,
        sums: Sequence[Tensor],
    ) -> None:
        self.kernels.backward(operands, out_gradient, qkv_gradient, sums)


def _trimmed(lists: Jagged) -> Jagged:
    items, starts = lists
    return Jagged(items[int(starts[0]) : int(starts[-1])], starts - starts[0])


def _selected(lists: Jagged, wanted: Tensor) -> Jagged:
    items, starts = _trimmed(lists)
    lengths = starts.diff()
    kept_starts = torch.cat([starts[:1], lengths[wanted].cumsum(0)])
    return Jagged(items[wanted.repeat_interleave(lengths)], kept_starts)
