"""The CPU's back end: index kernels become loops, and keys are hashed and counted, not sorted."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.indexing import keys as host_keys
from nestc_runtime.core.indexing.backend import Distinct, IndexBackend, IndexKernel
from nestc_runtime.core.indexing.loops import compiled
from nestc_runtime.core.threads import parallel_for


class HostBackend(IndexBackend):
    def run(self, kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
        if count:
            plain = (x.numpy() if isinstance(x, Tensor) else x for x in arguments)
            parallel_for(compiled(kernel), host_keys.FLOATS_A_KEY, count, *plain)

    def empty(self, count: int) -> Tensor:
        """torch's aligned blocks do not fit the holes that they leave, so the heap would grow."""
        return torch.from_numpy(np.empty(count, np.int64))

    def slices(self, values: Tensor, firsts: Tensor, starts: Tensor, total: int) -> Tensor:
        return torch.from_numpy(
            host_keys.slices(values.numpy(), firsts.numpy(), starts.numpy(), total)
        )

    def segment_ids(self, starts: Tensor, total: int) -> Tensor:
        return torch.from_numpy(host_keys.repeated(None, starts.numpy(), total))

    def repeated(self, values: Tensor, starts: Tensor, total: int) -> Tensor:
        return torch.from_numpy(host_keys.repeated(values.numpy(), starts.numpy()[:-1], total))

    def counting_sort(
        self, labels: Tensor, count: int, values: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        given = None if values is None else values.numpy()
        ordered, starts = host_keys.counting_sort(labels.numpy(), count, given)
        return torch.from_numpy(ordered), torch.from_numpy(starts)

    def distinct(self, keys: Tensor) -> Distinct:
        found, inverse = host_keys.deduplicate(keys.numpy())
        return _Unpadded(found, torch.from_numpy(found.keys), torch.from_numpy(inverse))


HOST = HostBackend()


@dataclass(frozen=True)
class _Unpadded:
    index: host_keys.KeySet
    keys: Tensor
    inverse: Tensor

    @property
    def last_place(self) -> Tensor:
        return torch.tensor([len(self.keys) - 1])

    def occurrences(self, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return HOST.counting_sort(self.inverse, len(self.keys), values)

    def find(self, keys: Tensor) -> Tensor:
        return torch.from_numpy(self.index.find(keys.numpy()))

    def unpadded(self) -> Self:
        return self
