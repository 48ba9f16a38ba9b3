"""Finds the tokens of a list that look up the same rows, so that a chain computes them once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.fused.lookups import InPlace

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class Tokens(NamedTuple):
    starts: Tensor
    offsets: Sequence[Tensor]  # for each gathered operand
    repeats: Tensor | None = None  # [tokens, 1]: how many tokens each stands for


def merge_repeats(starts: Tensor, gathered: Sequence[InPlace]) -> Tokens:
    """Each list's distinct tokens. Their gradients will fill the first rows of each leaf.

    The last row is spare whenever a token recurs, and stays zero as the gradient of the repeats.
    """
    offsets = np.stack([lookup.offsets.numpy() for lookup in gathered])
    kept_starts, total = np.zeros(len(starts), np.int64), offsets.shape[1]
    repeats, moved = np.zeros((total, 1), np.float32), np.empty(total, np.int64)
    kept = _merge(starts.numpy(), offsets, kept_starts, repeats, moved)
    if kept < total:
        for lookup in gathered:
            lookup.leaf.detach()[-1] = 0
            lookup.move_gradients(torch.from_numpy(moved))
    return Tokens(
        torch.from_numpy(kept_starts),
        [torch.from_numpy(row[:kept]) for row in offsets],
        torch.from_numpy(repeats[:kept]),
    )


@host_kernel
def _merge(
    starts: Ints, offsets: Ints, kept_starts: Ints, repeats: NDArray[np.float32], moved: Ints
) -> int:
    """Packs `offsets` in place. A slot that names a token of an earlier list counts as empty."""
    size = 2
    for i in range(len(starts) - 1):
        while size < 8 * (starts[i + 1] - starts[i]):
            size *= 2
    slots = np.full(size, -1, np.int64)
    kept = 0
    for i in range(len(starts) - 1):
        for j in range(starts[i], starts[i + 1]):
            mixed = 0
            for k in range(len(offsets)):
                mixed = (mixed + offsets[k, j]) * _GOLDEN
            slot = (mixed >> 40) & (size - 1)
            while slots[slot] >= kept_starts[i]:
                same = True
                for k in range(len(offsets)):
                    same &= offsets[k, slots[slot]] == offsets[k, j]
                if same:
                    moved[j] = len(moved) - 1
                    break
                slot = (slot + 1) & (size - 1)
            else:
                for k in range(len(offsets)):
                    offsets[k, kept] = offsets[k, j]
                slots[slot] = moved[j] = kept
                kept += 1
            repeats[slots[slot], 0] += 1
        kept_starts[i + 1] = kept
    return kept
