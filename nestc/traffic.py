"""How many distinct keys a number of ids holds: what decides the traffic of every stage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

# Keys whose ranks are within this ratio count as equally likely, which errs by under 0.1%.
_BAND_RATIO = 1.1


@dataclass(frozen=True, eq=False)
class Popularity:
    """The chance of each of a table's keys. Ids are taken to be drawn independently."""

    bands: tuple[tuple[float, float], ...]  # how many keys, and the chance that an id is each one

    @classmethod
    def of_weights(cls, bands: list[tuple[float, float]]) -> Self:
        total = sum(keys * weight for keys, weight in bands)
        return cls(tuple((keys, weight / total) for keys, weight in bands))

    def distinct(self, *draws: float, unless: float = 0) -> float:
        """The expected keys that are in every one of `draws`, and not among `unless` more ids.

        Each is a number of ids: `distinct(n)` counts the keys in a batch of n, and
        `distinct(n, m)` those of them that a batch of m also uses.
        """
        return _distinct(self, draws, unless)


@lru_cache(maxsize=1024)
def zipf(rows: int, skew: float) -> Popularity:
    """The key of rank k has a chance in proportion to k ** -skew."""
    return Popularity.of_weights(list(_zipf_bands(rows, skew)))


@lru_cache(maxsize=1024)
def observed(frequencies: tuple[tuple[int, int], ...], rows: int) -> Popularity:
    """From a sample of ids: pairs of a count, and how many keys were seen that many times.

    Keys seen once stand for those never seen too. Chao's estimate says how many those are.
    """
    keys_seen = dict(frequencies)
    once, twice = keys_seen.pop(1, 0), keys_seen.get(2, 0)
    never = min(once * (once - 1) / (2 * twice + 2), max(rows - once - sum(keys_seen.values()), 0))
    rare = [(once + never, once / (once + never))] if once else []
    return Popularity.of_weights([*rare, *((keys, count) for count, keys in keys_seen.items())])


def _zipf_bands(rows: int, skew: float) -> Iterator[tuple[float, float]]:
    first = 1
    while first <= rows:
        end = min(max(first + 1, int(first * _BAND_RATIO)), rows + 1)
        yield end - first, ((first + end - 1) / 2) ** -skew
        first = end


@lru_cache(maxsize=65_536)
def _distinct(popularity: Popularity, draws: tuple[float, ...], unless: float) -> float:
    total = 0.0
    for keys, chance in popularity.bands:
        log_missed = math.log1p(-min(chance, 1 - 1e-16))
        present = math.prod(-math.expm1(count * log_missed) for count in draws)
        total += keys * present * math.exp(unless * log_missed)
    return total
