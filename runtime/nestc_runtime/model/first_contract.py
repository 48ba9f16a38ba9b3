"""Runs the kernels of a package from before there were versions under today's contracts.

Their table kernels expect lists that cover their items exactly, and skip no entry. So what they
must not see is taken out first, which waits for the device. Compiling the program again removes
that cost.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.spec import Precision
from nestc_runtime.tables.kernels import Rows


@dataclass(frozen=True)
class _Adapter:
    kernels: Any

    def __getattr__(self, name: str) -> Any:
        """What is not adapted has kept its meaning."""
        return getattr(self.kernels, name)


class CompactingKernels(_Adapter):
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


class Float32Attention(_Adapter):
    """Attention kernels that have one precision, and do not name it."""

    precision: Precision = "fp32"


def _trimmed(lists: Jagged) -> Jagged:
    items, starts = lists
    return Jagged(items[int(starts[0]) : int(starts[-1])], starts - starts[0])


def _selected(lists: Jagged, wanted: Tensor) -> Jagged:
    items, starts = _trimmed(lists)
    lengths = starts.diff()
    kept_starts = torch.cat([starts[:1], lengths[wanted].cumsum(0)])
    return Jagged(items[wanted.repeat_interleave(lengths)], kept_starts)
