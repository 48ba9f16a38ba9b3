"""Dropout whose mask is a hash, so that no split or order of the samples changes it."""

import torch
from torch import Tensor, nn

from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import derive

# Multipliers of SplitMix64 and of MurmurHash3's finalizer, as the signed numbers that torch has.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_64 = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_MIX_32 = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


class Dropout(nn.Module):
    """Hashes the seed, this use's name, the step, the place, the position and the column."""

    def __init__(self, p: float, seed: int, name: str) -> None:
        super().__init__()
        self.p = p
        self.key = derive("dropout", seed, name)

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def forward(self, x: Tensor, batch: MicroBatch, lists: Lists | None = None) -> Tensor:
        if not self.training or self.p == 0:
            return x
        keys = _mix(batch.places * _GOLDEN + derive(self.key, batch.step), _MIX_64)
        if lists is not None:
            keys = _mix(keys[lists.owners] + lists.positions * _GOLDEN, _MIX_64)
        kept = _uniform(keys, x.shape[1]) >= int(self.p * 2**32) - 2**31
        return x * kept.to(x.dtype).mul_(1 / (1 - self.p))


def _uniform(keys: Tensor, width: int) -> Tensor:
    """`[keys, width]` of int32: each key's halves are the start and stride of its own sequence."""
    starts, strides = (keys >> 32).int(), (keys << 32 >> 32).int() | 1
    columns = torch.arange(width, dtype=torch.int32, device=keys.device)
    return _mix((strides.unsqueeze(1) * columns).add_(starts.unsqueeze(1)), _MIX_32)


def _mix(words: Tensor, rounds: tuple[tuple[int, int], ...]) -> Tensor:
    """Scrambles in place. The mask makes torch's arithmetic shift a logical one."""
    bits = 8 * words.element_size()
    for shift, multiplier in rounds:
        words ^= (words >> shift).bitwise_and_((1 << (bits - shift)) - 1)
        words *= multiplier
    return words
