"""One list of ids for each sample, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..._runtime.arrays import Ints, joined, starts_of
from ..._runtime.batches.slices import slices


@dataclass(frozen=True)
class Lists:
    values: Ints
    lengths: Ints

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(joined(part.values for part in parts), joined(part.lengths for part in parts))

    @cached_property
    def starts(self) -> Ints:
        return starts_of(self.lengths)

    def between(self, first: int, stop: int) -> Self:
        """The lists of those samples."""
        values = self.values[self.starts[first] : self.starts[stop]]
        return type(self)(values, self.lengths[first:stop])

    def take(self, samples: Ints) -> Self:
        return self._slices(self.starts[samples], self.lengths[samples])

    def trimmed(self, drop_first: int, drop_last: int) -> Self:
        if not (drop_first or drop_last):
            return self
        lengths = np.maximum(self.lengths - drop_first - drop_last, 0)
        return self._slices(self.starts[:-1] + drop_first, lengths)

    def last(self, count: int) -> Self:
        if self.lengths.max(initial=0) <= count:
            return self
        lengths = np.minimum(self.lengths, count)
        return self._slices(self.starts[1:] - lengths, lengths)

    def _slices(self, firsts: Ints, lengths: Ints) -> Self:
        return type(self)(slices(self.values, firsts, lengths), lengths)
