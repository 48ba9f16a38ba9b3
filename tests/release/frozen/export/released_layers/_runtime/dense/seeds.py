"""Randomness that depends on the seed and a name, and on nothing that ran before."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

_generators = threading.RLock()  # they are global, and trainers may be built on several threads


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
