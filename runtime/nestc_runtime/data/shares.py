"""A rank's share of each global batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Batch = dict[str, Tensor | tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Share:
    """Which consecutive samples of a global batch of `batch` belong to one rank."""

    batch: int
    rank: int = 0
    world_size: int = 1
    sample_group: int = 1

    def of(self, samples: int) -> range:
        """The places that it takes in a batch of that many samples; perhaps none."""
        return range(self._start(self.rank, samples), self._start(self.rank + 1, samples))

    def _start(self, rank: int, samples: int) -> int:
        groups = -(-samples // self.sample_group)
        return min(-(-groups * rank // self.world_size) * self.sample_group, samples)


class Data(Protocol):
    """A source of batches whose global batches are the same on any number of ranks."""

    def estimated_steps(self) -> int:
        """About how many batches an epoch has."""

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """This rank's share of each global batch of an epoch, from batch number `start` on."""
