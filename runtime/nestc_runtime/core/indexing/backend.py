"""The back end that uses only torch's operations. None of its methods waits for a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor, where

ABSENT = -1
IndexKernel = Callable[..., None]
Kernel = TypeVar("Kernel", bound=IndexKernel)
DEVICE_KERNELS: list[IndexKernel] = []


def index_kernel(function: Kernel) -> Kernel:
    """Marks a kernel that a step may launch, so that a device compiles it beforehand."""
    DEVICE_KERNELS.append(function)
    return function


class Distinct(Protocol):
    """The distinct ones among some keys, in an order that depends only on those keys.

    The host cannot know their number without waiting, so on a device they are followed by padding.
    """

    @property
    def keys(self) -> Tensor:
        """Padding is `ABSENT`."""

    @property
    def last_place(self) -> Tensor:
        """One element: the place of the last key that is not padding."""

    @property
    def inverse(self) -> Tensor:
        """The place of each key that was given."""

    def occurrences(self, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A `counting_sort` of the given keys by their places."""

    def find(self, keys: Tensor) -> Tensor:
        """Each key's place, or `ABSENT`."""

    def unpadded(self) -> "Distinct":
        """This waits for the device."""


class IndexBackend:
    """The defaults are those of the host's memory."""

    location = torch.device("cpu")

    def run(self, kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
        """Runs an index kernel at each place below `count`."""
        if count:
            kernel(self.arange(count), *arguments)

    def warm_up(self) -> None:
        """Compiles what would otherwise stall a step."""

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Tensors of one type, where this back end works. Those from the host travel together."""
        return tensors

    def upload_joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """Vectors of the host, end to end, where this back end works."""
        return torch.cat(list(tensors))

    def empty(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int64, device=self.location)

    def arange(self, count: int) -> Tensor:
        """It may be shared, so it must not be changed."""
        return torch.arange(count, device=self.location)

    def segment_ids(self, starts: Tensor, total: int) -> Tensor:
        """For each of `total` elements, the segment `starts[i]:starts[i + 1]` that it is in."""
        return torch.searchsorted(starts[1:], self.arange(total), right=True)

    def repeated(self, values: Tensor, starts: Tensor, total: int) -> Tensor:
        """`total` elements, in which all of `starts[i]:starts[i + 1]` are `values[i]`."""
        return values.index_select(0, self.segment_ids(starts, total))

    def slices(self, values: Tensor, firsts: Tensor, starts: Tensor, total: int) -> Tensor:
        """`total` elements, in which `starts[i]:starts[i + 1]` has the values from `firsts[i]`."""
        joined, lists = values.new_empty(total), self.segment_ids(starts, total)
        self.run(_copy_slices, total, values, lists, firsts, starts, joined)
        return joined

    def counting_sort(
        self, labels: Tensor, count: int, values: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Values sorted stably by label, and where those of each label below `count` begin.

        The values are by default the positions. The label `count` is for padding, which comes last.
        """
        ordered, order = labels.sort(stable=True)
        return _picked(values, order), torch.searchsorted(ordered, self.arange(count + 1))

    def distinct(self, keys: Tensor) -> Distinct:
        count = len(keys)
        ordered, order = keys.sort(stable=True)
        is_new, distinct, inverse = self.empty(count), self.empty(count), self.empty(count)
        self.run(_mark_changes, count, ordered, is_new)
        places = is_new.cumsum(0)
        starts = torch.searchsorted(places, self.arange(count + 1))
        self.run(_number, count, count, ordered, order, places, starts, distinct, inverse)
        return _Sorted(self, distinct, inverse, ordered, order, places, starts)


TORCH = IndexBackend()


@dataclass(frozen=True)
class _Sorted:
    backend: IndexBackend
    keys: Tensor
    inverse: Tensor
    ordered: Tensor  # the keys that were given, ascending
    order: Tensor  # their positions,
    places: Tensor  # and their places
    starts: Tensor

    @property
    def last_place(self) -> Tensor:
        return self.places[-1:]

    def occurrences(self, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _picked(values, self.order), self.starts

    def find(self, keys: Tensor) -> Tensor:
        if not (size := len(self.ordered)):
            return torch.full_like(keys, ABSENT)
        found = torch.searchsorted(self.ordered, keys)
        self.backend.run(_confirm, len(keys), size, self.ordered, self.places, keys, found)
        return found

    def unpadded(self) -> Self:
        count = int(self.last_place) + 1 if len(self.places) else 0
        return replace(self, keys=self.keys[:count], starts=self.starts[: count + 1])


def _picked(values: Tensor | None, positions: Tensor) -> Tensor:
    return positions if values is None else values.index_select(0, positions)


@index_kernel
def _mark_changes(i: Tensor, ordered: Tensor, is_new: Tensor) -> None:
    is_new[i] = where(ordered[i] != ordered[where(i > 0, i - 1, i)], 1, 0)


@index_kernel
def _number(
    i: Tensor,
    size: int,
    ordered: Tensor,
    order: Tensor,
    places: Tensor,
    starts: Tensor,
    keys: Tensor,
    inverse: Tensor,
) -> None:
    inverse[order[i]] = places[i]
    first = starts[i]
    keys[i] = where(first < size, ordered[where(first < size, first, 0)], ABSENT)


@index_kernel
def _confirm(
    i: Tensor, size: int, ordered: Tensor, places: Tensor, keys: Tensor, found: Tensor
) -> None:
    nearest = where(found[i] < size, found[i], 0)
    found[i] = where(ordered[nearest] == keys[i], places[nearest], ABSENT)


@index_kernel
def _copy_slices(
    i: Tensor, source: Tensor, lists: Tensor, firsts: Tensor, starts: Tensor, target: Tensor
) -> None:
    target[i] = source[firsts[lists[i]] + i - starts[lists[i]]]
