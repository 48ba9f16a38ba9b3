"""One rank's samples, as the program's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.nested import NestedBatch
from nestc_runtime.core.arrays import Floats
from nestc_runtime.core.indexing.backend import TORCH, IndexBackend
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.spec import Ids, Target


@dataclass(frozen=True)
class Columns:
    """An `id` input is a list of one. Ids lie where `backend` works, and all else on the host.

    A list of floats is held as the floats' bits, so that it is cut, moved and split as ids are.
    """

    samples: int
    floats: Mapping[str, Floats]
    lists: Mapping[str, Jagged]
    drawn: Mapping[str, Tensor] = field(default_factory=dict)  # the step's negatives
    backend: IndexBackend = TORCH
    nested: NestedBatch | None = None  # the same samples, as a TorchRec model takes them

    def to(self, backend: IndexBackend) -> Self:
        """The ids that are on the host travel in one copy."""
        if backend is self.backend and not self.drawn:
            return self
        ids = [*(lists.values for lists in self.lists.values()), *self.drawn.values()]
        moved = iter(backend.upload(ids))
        lists = {name: Jagged(next(moved), each.starts) for name, each in self.lists.items()}
        drawn = dict(zip(self.drawn, moved, strict=True))
        return replace(self, lists=lists, drawn=drawn, backend=backend)

    def view(self, ids: Ids) -> Jagged:
        if ids.input in self.drawn:  # all the samples share them, so they go with the first
            starts = torch.arange(self.samples + 1).clamp_(max=1) * len(self.drawn[ids.input])
            return Jagged(self.drawn[ids.input][: int(starts[-1])], starts)
        lists = self.lists[ids.input].trimmed(ids.drop_first, ids.drop_last, self.backend)
        return lists.last(1, self.backend) if ids.last else lists

    def lengths(self, ids: Ids) -> Tensor:
        """Those of an input's `view`, with no work on its ids."""
        lengths = self.lists[ids.input].lengths - (ids.drop_first + ids.drop_last)
        return lengths.clamp_(0, 1 if ids.last else None)

    def all_lengths(self, inputs: Sequence[str]) -> Tensor:
        """`[inputs, samples]`."""
        lengths = np.empty((len(inputs), self.samples), np.int64)
        for name, own in zip(inputs, lengths, strict=True):
            starts = self.lists[name].starts.numpy()
            np.subtract(starts[1:], starts[:-1], out=own)
        return torch.from_numpy(lengths)

    def classes(self, ids: Ids) -> Tensor:
        """Ids that the dense graph reads as numbers. The last of an empty list reads as 0."""
        lists = self.view(ids)
        if not ids.last:
            return lists.values
        (places,) = self.backend.upload([lists.starts[1:] * lists.lengths])
        return torch.cat([lists.values.new_zeros(1), lists.values]).index_select(0, places)

    def target(self, target: Target) -> Tensor:
        """What the dense graph receives: ids, or `[tokens, 1]` for a list of floats."""
        values = self.classes(target.ids)
        return values.int().view(torch.float32).unsqueeze(1) if target.floats else values

    def count(self, tokens: Ids | None) -> int:
        """How many tokens the lists hold or, with none, how many samples there are."""
        if self.nested:
            return self.nested.terms
        return self.samples if tokens is None else int(self.lengths(tokens).sum())

    def take(self, samples: Tensor) -> Self:
        floats = {name: column[samples.numpy()] for name, column in self.floats.items()}
        lists = {name: column.take(samples, self.backend) for name, column in self.lists.items()}
        nested = self.nested and self.nested.take(samples)
        return replace(self, samples=len(samples), floats=floats, lists=lists, nested=nested)

    def between(self, first: int, stop: int) -> Self:
        if stop - first == self.samples:
            return self
        floats = {name: column[first:stop] for name, column in self.floats.items()}
        lists = {name: column.between(first, stop) for name, column in self.lists.items()}
        nested = self.nested and self.nested.take(slice(first, stop))
        return replace(self, samples=stop - first, floats=floats, lists=lists, nested=nested)
