"""Lists of different lengths, laid end to end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.core.indexing.backend import TORCH, IndexBackend


class Jagged(NamedTuple):
    """List i is `values[starts[i]:starts[i + 1]]`.

    An input's ids may be on a device, but its `starts` stay on the host, which so knows every
    size without waiting. The methods that make new values take the back end that holds the old.
    """

    values: Tensor
    starts: Tensor

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Tensor) -> "Jagged":
        return cls(values, cumulative(lengths))

    @classmethod
    def cat(cls, parts: Sequence["Jagged"]) -> "Jagged":
        """The lists of all the parts, on the host."""
        nothing = torch.empty(0, dtype=torch.int64)
        values = torch.cat([nothing, *(part.values for part in parts)])
        return cls.from_lengths(values, torch.cat([nothing, *(part.lengths for part in parts)]))

    @property
    def size(self) -> int:
        """The number of lists."""
        return self.starts.numel() - 1

    @property
    def lengths(self) -> Tensor:
        return self.starts.diff()

    def between(self, first: int, stop: int) -> "Jagged":
        """The lists from `first` up to `stop`, whose `starts` must be on the host."""
        start, end = int(self.starts[first]), int(self.starts[stop])
        return Jagged(self.values[start:end], self.starts[first : stop + 1] - start)

    def take(
        self, lists: Tensor, backend: IndexBackend = TORCH, total: int | None = None
    ) -> "Jagged":
        """Those lists, in that order. Knowing their `total` length spares a wait for a device."""
        firsts, lengths = (x.index_select(0, lists) for x in (self.starts, self.lengths))
        return self._slices(firsts, lengths, backend, total)

    def trimmed(self, first: int, last: int, backend: IndexBackend = TORCH) -> "Jagged":
        """Each list without its `first` and its `last` so many values."""
        if not (first or last):
            return self
        lengths = (self.lengths - (first + last)).clamp_(min=0)
        return self._slices(self.starts[:-1] + first, lengths, backend)

    def last(self, count: int | Tensor, backend: IndexBackend = TORCH) -> "Jagged":
        """At most that many values from the end of each list."""
        lengths = self.lengths.clamp_(max=count)
        if int(lengths.sum()) == len(self.values):
            return self
        return self._slices(self.starts[1:] - lengths, lengths, backend)

    def _slices(
        self, firsts: Tensor, lengths: Tensor, backend: IndexBackend, total: int | None = None
    ) -> "Jagged":
        starts = cumulative(lengths)
        total = int(starts[-1]) if total is None else total
        firsts, bounds = backend.upload([firsts, starts])
        return Jagged(backend.slices(self.values, firsts, bounds, total), starts)


def cumulative(lengths: Tensor) -> Tensor:
    """Where each of these lengths begins when they are laid end to end, and then where all end."""
    return functional.pad(lengths.cumsum(0), (1, 0))
