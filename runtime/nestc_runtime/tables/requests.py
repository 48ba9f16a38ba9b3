"""What ranks ask of the owners of rows, and where the answers lie in the exchange buffers.

Both ends work out the layout from the same requests, so no offset ever travels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from nestc_runtime.arrays import Ints, joined, starts_of
from nestc_runtime.tables.jit import host_kernel
from nestc_runtime.tables.keys import collect
from nestc_runtime.tables.placement import Placement

ALIGNMENT = 4  # floats: a GPU loads 128 bits at once only from such an offset
_FIELD_BITS = 16
_FIELD_MASK = (1 << _FIELD_BITS) - 1


@dataclass(frozen=True)
class Layout:
    """Rows of every width in one flat buffer, by micro-batch and then by peer.

    Each micro-batch is therefore one exchange, however many tables there are.
    """

    offsets: Ints  # of each request's row
    sizes: Ints  # [micro-batches, peers], in floats

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def pieces(self, flat: Tensor, part: int) -> tuple[Tensor, list[int]]:
        """One micro-batch's stretch of the buffer, and each peer's share of it."""
        sizes: list[int] = self.sizes[part].tolist()
        return flat.narrow(0, int(self.sizes[:part].sum()), sum(sizes)), sizes


class Requests(NamedTuple):
    """Rows that one rank wants of another, each once for the whole batch."""

    peers: Ints  # the owner, to the rank that asks; to the owner, who asks
    groups: Ints
    rows: Ints  # in the owner's shard of the group
    first: Ints  # the row travels before this micro-batch,
    last: Ints  # and its gradient returns after this one

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(joined(part[field] for part in parts) for field in range(len(cls._fields))))

    def packed(self, ranks: int) -> tuple[Ints, Ints]:
        """Two words for each request, sorted by peer, and how many each peer gets."""
        order, starts = collect(self.peers, np.arange(len(self.peers)), ranks)
        tags = (self.groups << _FIELD_BITS | self.first) << _FIELD_BITS | self.last
        return np.stack([self.rows[order], tags[order]], axis=1), np.diff(starts)

    @classmethod
    def unpacked(cls, words: Ints, counts: Ints) -> Self:
        rows, tags = np.ascontiguousarray(words.T)
        peers = np.repeat(np.arange(len(counts)), counts)
        first, last = tags >> _FIELD_BITS & _FIELD_MASK, tags & _FIELD_MASK
        return cls(peers, tags >> 2 * _FIELD_BITS, rows, first, last)

    def layouts(self, placement: Placement, micro_batches: int) -> tuple[Layout, Layout]:
        """That of the rows, and that of their gradients."""
        widths = placement.widths[self.groups]

        def by(parts: Ints) -> Layout:
            pieces = parts * placement.ranks + self.peers
            offsets, sizes = _pack(pieces, widths, micro_batches * placement.ranks)
            return Layout(offsets + starts_of(sizes)[pieces], sizes.reshape(micro_batches, -1))

        return by(self.first), by(self.last)


@host_kernel
def _pack(pieces: Ints, widths: Ints, piece_count: int) -> tuple[Ints, Ints]:
    """Each row's offset within its piece, and the size of each piece."""
    offsets, sizes = np.empty_like(pieces), np.zeros(piece_count, np.int64)
    for row in range(len(pieces)):
        offset = sizes[pieces[row]]
        if widths[row] % ALIGNMENT == 0:
            offset += -offset % ALIGNMENT
        offsets[row], sizes[pieces[row]] = offset, offset + widths[row]
    for piece in range(piece_count):
        sizes[piece] += -sizes[piece] % ALIGNMENT
    return offsets, sizes
