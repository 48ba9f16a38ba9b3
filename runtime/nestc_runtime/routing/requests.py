"""What ranks ask of the owners of rows, and where the answers lie in the exchange buffers.

Both ends work out the layout from the same requests, so no offset ever travels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints, joined, starts_of
from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.tables.placement import Placement

ALIGNMENT = 4  # floats: a GPU loads 128 bits at once only from such an offset
EARLY = -1
"""The part of the rows that travels before the previous batch's update."""

Words = NDArray[np.int32 | np.int64]
_HEADER_WORDS = 3
_PART_BITS = 16


@dataclass(frozen=True)
class Layout:
    """Vectors of every width in one flat buffer, by part and then by peer.

    Each part is therefore one exchange, however many tables there are.
    """

    offsets: Ints  # of each request's vector
    sizes: Ints  # [the early part, the micro-batches and the late part; peers], in floats

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def pieces(self, flat: Tensor, part: int) -> tuple[Tensor, list[int]]:
        """One part's stretch of the buffer, and each peer's share of it."""
        sizes: list[int] = self.sizes[part - EARLY].tolist()
        return flat.narrow(0, int(self.sizes[: part - EARLY].sum()), sum(sizes)), sizes


@dataclass(frozen=True)
class Requests:
    """Vectors that one rank wants of another, each once for the whole batch."""

    peers: Ints  # the owner, to the rank that asks; to the owner, who asks
    groups: Ints
    first: Ints  # the vector travels before this micro-batch,
    last: Ints  # and its gradient returns after this one
    rows: Lists  # it is their sum: one row of the owner's shard, or all that it has of a bag

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = ("peers", "groups", "first", "last")
        peers, groups, first, last = (joined(getattr(p, name) for p in parts) for name in fields)
        return cls(peers, groups, first, last, Lists.joined([part.rows for part in parts]))

    def packed(self, placement: Placement) -> tuple[Words, Ints]:
        """The words that say it, sorted by peer, and how many each peer gets."""
        lengths = self.rows.lengths
        counts = np.bincount(self.peers, lengths + _HEADER_WORDS, placement.ranks).astype(np.int64)
        words = np.empty(counts.sum(), np.int32 if placement.has_short_rows else np.int64)
        parts = self.first << _PART_BITS | self.last
        _pack(self.peers, self.groups, parts, lengths, self.rows.values, starts_of(counts), words)
        return words, counts

    @classmethod
    def unpacked(cls, words: Words, counts: Ints) -> Self:
        peers, groups, parts, lengths, rows = _unpack(words, starts_of(counts))
        first, last = np.divmod(parts, 1 << _PART_BITS)
        return cls(peers, groups, first, last, Lists(rows, lengths))

    def rows_of(self, group: int) -> Ints:
        return self.rows.take(np.flatnonzero(self.groups == group)).values

    def rows_layout(self, placement: Placement, micro_batches: int) -> Layout:
        return self._layout(self.first, placement.widths, placement.ranks, micro_batches)

    def gradients_layout(self, placement: Placement, micro_batches: int) -> Layout:
        return self._layout(self.last, placement.gradient_widths, placement.ranks, micro_batches)

    def _layout(self, parts: Ints, widths: Ints, ranks: int, micro_batches: int) -> Layout:
        pieces = (parts - EARLY) * ranks + self.peers
        offsets, sizes = _lay_out(pieces, widths[self.groups], (micro_batches + 2) * ranks)
        return Layout(offsets + starts_of(sizes)[pieces], sizes.reshape(-1, ranks))


@host_kernel(allocates=False)
def _pack(
    peers: Ints, groups: Ints, parts: Ints, lengths: Ints, rows: Ints, cursors: Ints, words: Words
) -> None:
    done = 0
    for request in range(len(peers)):
        at, length = cursors[peers[request]], lengths[request]
        words[at], words[at + 1], words[at + 2] = groups[request], parts[request], length
        for row in range(length):
            words[np.uint64(at + _HEADER_WORDS + row)] = rows[np.uint64(done + row)]
        cursors[peers[request]] += _HEADER_WORDS + length
        done += length


@host_kernel
def _unpack(words: Words, starts: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    fields = np.empty((4, len(words) // _HEADER_WORDS), np.int64)
    rows, count, done = np.empty(len(words), np.int64), 0, 0
    for peer in range(len(starts) - 1):
        at = starts[peer]
        while at < starts[peer + 1]:
            length = words[at + 2]
            fields[0, count], fields[1, count] = peer, words[at]
            fields[2, count], fields[3, count] = words[at + 1], length
            for row in range(length):
                rows[np.uint64(done + row)] = words[np.uint64(at + _HEADER_WORDS + row)]
            count, done, at = count + 1, done + length, at + _HEADER_WORDS + length
    return fields[0][:count], fields[1][:count], fields[2][:count], fields[3][:count], rows[:done]


@host_kernel
def _lay_out(pieces: Ints, widths: Ints, piece_count: int) -> tuple[Ints, Ints]:
    """Each vector's offset within its piece, and the size of each piece."""
    offsets, sizes = np.empty_like(pieces), np.zeros(piece_count, np.int64)
    for row in range(len(pieces)):
        offset = sizes[pieces[row]]
        if widths[row] % ALIGNMENT == 0:
            offset += -offset % ALIGNMENT
        offsets[row], sizes[pieces[row]] = offset, offset + widths[row]
    for piece in range(piece_count):
        sizes[piece] += -sizes[piece] % ALIGNMENT
    return offsets, sizes
