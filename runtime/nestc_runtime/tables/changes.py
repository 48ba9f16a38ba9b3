"""Which rows training has changed since each of the last few checkpoints, for incremental saves.

A step sets a flag for each row that it updates, where the rows are. A save folds the flags into a
bitmap for each checkpoint. Dynamic tables need neither, since each row has its last use.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints

REMEMBERED = 8  # checkpoints, each of which costs a bit for every row


class Extent(NamedTuple):
    rows: int
    location: torch.device


@dataclass(frozen=True)
class Since:
    """What has changed since one checkpoint."""

    checkpoint: str
    steps: int
    bitmaps: Mapping[int, NDArray[np.uint8]]  # by group

    def rows(self, group: int, among: range) -> Ints:
        if group not in self.bitmaps:
            return np.empty(0, np.int64)
        bits = np.unpackbits(self.bitmaps[group][among.start // 8 : -(-among.stop // 8)])
        return np.flatnonzero(bits[among.start % 8 :][: len(among)].view(np.bool_)) + among.start


class Changes:
    """It costs nothing until there is a checkpoint. Only `note` may be called during a run."""

    def __init__(self, extents: Mapping[int, Extent]) -> None:
        """`extents` has the groups of fixed tables that are trained."""
        self._extents = extents
        self._flags: dict[int, Tensor] = {}
        self._since: dict[Hashable, Since] = {}  # the least recently used first

    def note(self, group: int, rows: Tensor) -> None:
        """One launch, which never waits. Padding of -1 sets a spare flag at the end."""
        if (flags := self._flags.get(group)) is not None:
            flags.index_fill_(0, rows, True)

    def begin(self, place: Hashable, checkpoint: str, steps: int) -> None:
        """The rows are now those of that checkpoint, which replaces any at the same place."""
        self._fold()
        self._flags = self._flags or {
            group: torch.zeros(rows + 1, dtype=torch.bool, device=location)
            for group, (rows, location) in self._extents.items()
        }
        bitmaps = {g: np.zeros(-(-len(flags) // 8), np.uint8) for g, flags in self._flags.items()}
        self._since.pop(place, None)
        self._since[place] = Since(checkpoint, steps, bitmaps)
        self._since = dict(list(self._since.items())[-REMEMBERED:])

    def knows(self, checkpoint: str) -> bool:
        return any(each.checkpoint == checkpoint for each in self._since.values())

    def since(self, checkpoint: str) -> Since:
        self._fold()
        place = next(key for key, each in self._since.items() if each.checkpoint == checkpoint)
        self._since[place] = self._since.pop(place)
        return self._since[place]

    def forget(self) -> None:
        """Rows have been replaced by other means than training."""
        self._flags, self._since = {}, {}

    def _fold(self) -> None:
        for group, flags in self._flags.items():
            bits = np.packbits(flags.cpu().numpy())
            for each in self._since.values():
                np.bitwise_or(each.bitmaps[group], bits, out=each.bitmaps[group])
            flags.zero_()
