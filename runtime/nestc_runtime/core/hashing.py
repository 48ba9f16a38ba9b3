"""SplitMix64 (Steele, Lea and Flood, 2014). Its values are part of the checkpoint format.

These functions use only arithmetic on int64, which wraps. So they work on numpy arrays, on
tensors, and inside index kernels.
"""

from typing import Any, TypeAlias

Bits: TypeAlias = Any

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST, _SECOND = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def finalize(bits: Bits) -> Bits:
    """Makes every bit depend on every other. The masks turn signed shifts into logical ones."""
    bits = (bits ^ (bits >> 30 & 0x3FFFFFFFF)) * _FIRST
    bits = (bits ^ (bits >> 27 & 0x1FFFFFFFFF)) * _SECOND
    return bits ^ (bits >> 31 & 0x1FFFFFFFF)


def mix(keys: Bits) -> Bits:
    """The generator's first output, when it is seeded with each key."""
    return finalize(keys + GOLDEN)


def bucket(keys: Bits, n: int | Bits) -> Bits:
    """Maps each key into 0..n-1: its `mix`, read as an unsigned number, modulo n."""
    bits = mix(keys)
    half = (bits >> 1 & 0x7FFFFFFFFFFFFFFF) % n
    rest = half - n + half + (bits & 1)  # 2 * half might overflow
    return rest + (rest >> 63 & n)
