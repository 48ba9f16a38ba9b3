"""Random numbers that are a hash, so that no split or order of the samples changes them."""

import torch
from torch import Tensor

from nestc_runtime.core.hashing import GOLDEN, finalize
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import derive

# The rounds of MurmurHash3's finalizer, with multipliers as the signed numbers that torch has.
_MIX_32 = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def streams(key: int, batch: MicroBatch, lists: Lists | None = None) -> Tensor:
    """A key for each sample or token: a hash of `key`, the step, the place and the position."""
    keys: Tensor = finalize(batch.places * GOLDEN + derive(key, batch.step))
    return keys if lists is None else finalize(keys[lists.owners] + lists.positions * GOLDEN)


def random_words(keys: Tensor, width: int) -> Tensor:
    """`[keys, width]` of int32: each key's halves are the start and stride of its own sequence."""
    starts, strides = (keys >> 32).int(), (keys << 32 >> 32).int() | 1
    columns = torch.arange(width, dtype=torch.int32, device=keys.device)
    return _mix((strides.unsqueeze(1) * columns).add_(starts.unsqueeze(1)))


def _mix(words: Tensor) -> Tensor:
    """Scrambles in place. The mask makes torch's arithmetic shift a logical one."""
    for shift, multiplier in _MIX_32:
        words ^= (words >> shift).bitwise_and_((1 << (32 - shift)) - 1)
        words *= multiplier
    return words
