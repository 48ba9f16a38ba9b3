"""Where vectors lie in the exchange buffers.

Both ends work that out from the same requests, so no offset ever travels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.indexing.backend import IndexBackend, index_kernel
from nestc_runtime.routing.requests import Parts

ALIGNMENT = 4  # floats: a GPU loads 128 bits at once only from such an offset


class Placed(NamedTuple):
    """One group's vectors in a buffer."""

    offsets: Tensor  # in the order of the requests
    order: Tensor | None  # the requests sorted by part, or None if they are so already
    ascending: Tensor  # the offsets in that order
    cuts: Ints  # where each part begins in it


@dataclass(frozen=True)
class Layout:
    """Vectors of every width in one flat buffer: by part, then by peer, then by group.

    Each part is therefore one exchange, however many tables there are.
    """

    sizes: Ints  # [parts, peers], in floats
    edges: Sequence[int]  # where each part begins, and then where all end
    groups: Mapping[int, Placed]

    @classmethod
    def of(
        cls, parts: Mapping[int, Parts], widths: Ints, shape: tuple[int, int], backend: IndexBackend
    ) -> Self:
        """A group of width 0 has no vectors here."""
        # The groups whose rows can be aligned come first, so only a peer's share needs padding.
        groups = sorted((g for g in parts if widths[g]), key=lambda g: widths[g] % ALIGNMENT > 0)
        counts = {group: parts[group].counts for group in groups}
        sizes = sum((counts[g] * widths[g] for g in groups), np.zeros(shape, np.int64))
        sizes += -sizes % ALIGNMENT
        placed, firsts = {}, starts_of(sizes.ravel())[:-1]
        for group in groups:
            placed[group] = _place(
                parts[group].numbers, counts[group], firsts, int(widths[group]), backend
            )
            firsts = firsts + counts[group].ravel() * widths[group]
        narrow = sizes.astype(np.min_scalar_type(sizes.max()))  # since there are some for each rank
        return cls(narrow, starts_of(sizes.sum(1)).tolist(), placed)

    @property
    def size(self) -> int:
        return self.edges[-1]

    def pieces(self, flat: Tensor, part: int) -> tuple[Tensor, list[int]]:
        """One part's stretch of the buffer, and each peer's share of it."""
        return flat[self.edges[part] : self.edges[part + 1]], self.sizes[part].tolist()


def _place(
    parts: Tensor | None, counts: Ints, firsts: Ints, width: int, backend: IndexBackend
) -> Placed:
    """`firsts` has the offset of the group's first vector, for each part and peer."""
    starts = starts_of(counts.ravel())
    count, shifts = int(starts[-1]), firsts - starts[:-1] * width
    edges, shift = backend.upload([torch.from_numpy(starts), torch.from_numpy(shifts)])
    offsets = ascending = backend.empty(count)
    backend.run(_lay_end_to_end, count, backend.segment_ids(edges, count), shift, width, ascending)
    order = None
    if parts is not None:
        order, _ = backend.counting_sort(parts, len(counts))
        offsets = torch.empty_like(ascending).index_copy_(0, order, ascending)
    return Placed(offsets, order, ascending, starts[:: counts.shape[1]].copy())


@index_kernel
def _lay_end_to_end(i: Tensor, pieces: Tensor, shifts: Tensor, width: int, offsets: Tensor) -> None:
    offsets[i] = shifts[pieces[i]] + i * width
