"""Randomness that depends on the seed and a name, and on nothing that ran before.

In a step, random numbers are a hash, so that no split or order of the samples changes them.
"""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.hashing import GOLDEN, finalize
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists

_generators = threading.RLock()  # they are global, and trainers may be built on several threads
# The rounds of MurmurHash3's finalizer, with multipliers as the signed numbers that torch has.
_MIX_32 = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def derive(*parts: int | str) -> int:
    """A 63-bit number that is the same in every process."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Layers built inside get the float32 weights of that seed and name, on every rank alike.

    A user's module may draw from any of the three global generators. All are left as they were.
    """
    derived = derive("weights", seed, name)
    with _generators, ExitStack() as stack:
        stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(derived)
        np.random.seed(derived % 2**32)
        random.seed(derived)
        yield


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
