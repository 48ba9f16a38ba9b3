"""Cuts lists into tiles of rows, so that a chain's values pass from step to step in the cache."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = Tensor | NDArray[np.generic]
"""Memory as a kernel takes it."""

_TILE_FLOATS = 2**18  # a few such values stay in the caches; smaller tiles cost more in calls
_FEWEST_ROWS = 512  # with fewer, reading the weights would slow the matrix products
_BLOCK = 32  # samples, when they stand in for a list


class Tile(NamedTuple):
    """A list may begin in one tile and end in another."""

    rows: slice
    lists: slice
    list_count: int
    starts: Array  # of the lists, counted from the tile's first row


def starts_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


@lru_cache(maxsize=16)
def blocks_of(samples: int, device: torch.device) -> Tensor:
    """The starts of equal runs of samples. They are kept, since making them takes two launches."""
    return torch.arange(0, samples + _BLOCK, _BLOCK, device=device).clamp_(max=samples)


def one_tile(starts: Array, rows: int) -> list[Tile]:
    count = len(starts) - 1
    return [Tile(slice(0, rows), slice(0, count), count, starts)] if rows else []


def host_tiles(starts: NDArray[np.int64], widest: int) -> Iterator[Tile]:
    size = max(_TILE_FLOATS // widest, _FEWEST_ROWS)
    total = int(starts[-1])
    edges = [*range(0, total, size), total]
    firsts = (starts.searchsorted(edges[:-1], "right") - 1).tolist()
    stops = starts.searchsorted(edges[1:]).tolist()
    for top, bottom, first, stop in zip(edges, edges[1:], firsts, stops, strict=False):
        own = starts[first : stop + 1] - top
        own[0], own[-1] = 0, bottom - top
        yield Tile(slice(top, bottom), slice(first, stop), stop - first, own)
