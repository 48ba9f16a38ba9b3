"""Random numbers that are a hash, so that no split or order of the samples changes them."""

import torch
from torch import Tensor

from ..._runtime.dense.graph import MicroBatch
from ..._runtime.dense.lists import Lists
from ..._runtime.dense.seeds import derive

# Multipliers of SplitMix64 and of MurmurHash3's finalizer, as the signed numbers that torch has.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_64 = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_MIX_32 = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def streams(key: int, batch: MicroBatch, lists: Lists | None = None) -> Tensor:
    """A key for each sample or token: a hash of `key`, the step, the place and the position."""
    keys = _mix(batch.places * _GOLDEN + derive(key, batch.step), _MIX_64)
    return keys if lists is None else _mix(keys[lists.owners] + lists.positions * _GOLDEN, _MIX_64)


def random_words(keys: Tensor, width: int) -> Tensor:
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
