"""Host kernels on keys: de-duplication, search and grouping. No program changes them."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.hashing import mix
from nestc_runtime.core.indexing.backend import ABSENT
from nestc_runtime.core.indexing.loops import compiled
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.simd import count_bits, prefetch
from nestc_runtime.core.threads import in_parallel, parallel_for, threads_for

_mix = compiled(mix, is_kernel=False)
Cells = NDArray[np.int32] | Ints
Words = NDArray[np.uint64]
FLOATS_A_KEY = 8  # reading that many takes about as long as the work on one key
_AHEAD = 16  # how many keys before its turn a cell is fetched from memory


class KeySet(Protocol):
    """Distinct keys, in an order that depends only on the keys that were given."""

    @property
    def keys(self) -> Ints: ...

    def find(self, keys: Ints) -> Ints:
        """Each key's place in this set, or `ABSENT`."""


class HashedKeys(NamedTuple):
    keys: Ints  # in order of first use
    cells: Cells  # an open-addressing index into them

    def find(self, keys: Ints) -> Ints:
        places = np.empty_like(keys)
        _find(len(keys), self.keys, self.cells, keys, places)
        return places


class _MarkedKeys(NamedTuple):
    keys: Ints  # ascending
    words: Words  # for each 64 possible keys: a bit for each, and how many keys come before

    def find(self, keys: Ints) -> Ints:
        places = np.empty_like(keys)
        _find_by_bits(len(keys), self.words, keys, places)
        return places


def deduplicate(keys: Ints) -> tuple[KeySet, Ints]:
    """The distinct keys, and each given key's place among them.

    Where a bitmap is not much larger than a hash table, it is three times as quick.
    """
    word_count = int(keys.view(np.uint64).max(initial=0)) // 64 + 1
    if word_count <= len(keys):
        words = np.zeros((word_count, 2), np.uint64)
        marked = _MarkedKeys(_mark(keys, words), words)
        return marked, marked.find(keys)
    few = len(keys) < 2**31
    cells = np.full(cell_count(len(keys)), ABSENT, np.int32) if few else empty_cells(len(keys))
    distinct, places = np.empty_like(keys), np.empty_like(keys)
    count = insert(keys, cells, distinct, 0, places)
    return HashedKeys(distinct[:count], cells), places


def cell_count(keys: int) -> int:
    return 1 << (3 * keys // 2).bit_length()


def empty_cells(keys: int) -> Ints:
    """An index with room for that many keys."""
    return np.full(cell_count(keys), ABSENT, np.int64)


@host_kernel(allocates=False)
def _home(key: int, cells: Cells) -> np.uint64:
    return np.uint64(_mix(key) & (len(cells) - 1))


@host_kernel(allocates=False)
def _cell_for(key: int, keys: Ints, cells: Cells) -> np.uint64:
    """The cell that holds the key, or the empty one where it belongs."""
    mask = np.uint64(len(cells) - 1)
    cell = _home(key, cells)
    while cells[cell] != ABSENT and keys[np.uint64(cells[cell])] != key:
        cell = (cell + np.uint64(1)) & mask
    return cell


@host_kernel(allocates=False)
def insert(keys: Ints, cells: Cells, distinct: Ints, count: int, places: Ints) -> int:
    """Adds the new keys after the first `count` of `distinct`, and returns how many it then has."""
    for use in range(len(keys)):
        prefetch(cells, _home(keys[min(use + _AHEAD, len(keys) - 1)], cells), 1)
        cell = _cell_for(keys[use], distinct, cells)
        if cells[cell] == ABSENT:
            cells[cell], distinct[count] = count, keys[use]
            count += 1
        places[use] = cells[cell]
    return count


@in_parallel(FLOATS_A_KEY)
@host_kernel(allocates=False)
def _find(first: int, stop: int, keys: Ints, cells: Cells, wanted: Ints, places: Ints) -> None:
    for place in range(first, stop):
        prefetch(cells, _home(wanted[min(place + _AHEAD, len(wanted) - 1)], cells), 1)
        places[place] = cells[_cell_for(wanted[place], keys, cells)]


@host_kernel
def _mark(keys: Ints, words: Words) -> Ints:
    """Fills the bitmap, and returns the distinct keys."""
    for key in keys:
        words[np.uint64(key >> 6), 0] |= np.uint64(1) << np.uint64(key & 63)
    distinct, count = np.empty_like(keys), 0
    for word in range(len(words)):
        bits, words[word, 1] = words[word, 0], count
        while bits:
            rest = bits & (bits - np.uint64(1))
            distinct[np.uint64(count)] = word * 64 + count_bits((bits ^ rest) - np.uint64(1))
            bits, count = rest, count + 1
    return distinct[:count]


@in_parallel(FLOATS_A_KEY)
@host_kernel(allocates=False)
def _find_by_bits(first: int, stop: int, words: Words, wanted: Ints, places: Ints) -> None:
    for place in range(first, stop):
        word = np.uint64(wanted[place]) >> np.uint64(6)
        inside = word < np.uint64(len(words))
        word *= np.uint64(inside)
        bit = np.uint64(1) << np.uint64(wanted[place] & 63)
        before = np.int64(words[word, 1]) + count_bits(words[word, 0] & (bit - np.uint64(1)))
        places[place] = before if inside & (words[word, 0] & bit != 0) else ABSENT


def counting_sort(labels: Ints, count: int, values: Ints | None = None) -> tuple[Ints, Ints]:
    """As `IndexBackend.counting_sort`. Each thread counts and places one share of the labels."""
    shares = min(threads_for(FLOATS_A_KEY, len(labels)), len(labels) // (count + 1) + 1)
    floats = FLOATS_A_KEY * len(labels) // shares + 1
    cursors, ordered = np.zeros((shares, count + 1), np.int64), np.empty_like(labels)
    parallel_for(_count_labels, floats, shares, labels, cursors)
    starts = _start_cursors(cursors)
    parallel_for(_place_values, floats, shares, labels, values, cursors, ordered)
    return ordered, starts


@host_kernel(allocates=False)
def _count_labels(first: int, stop: int, labels: Ints, counts: Ints) -> None:
    for share in range(first, stop):
        own, size = counts[share], len(labels)
        for place in range(size * share // len(counts), size * (share + 1) // len(counts)):
            own[np.uint64(labels[np.uint64(place)])] += 1


@host_kernel
def _start_cursors(cursors: Ints) -> Ints:
    """Turns each share's count of a label into the place of its first. Returns each label's."""
    place = 0
    for label in range(cursors.shape[1]):
        for share in range(len(cursors)):
            cursors[share, label], place = place, place + cursors[share, label]
    starts: Ints = cursors[0].copy()
    return starts


@host_kernel(allocates=False)
def _place_values(
    first: int, stop: int, labels: Ints, values: Ints | None, cursors: Ints, ordered: Ints
) -> None:
    for share in range(first, stop):
        own, size = cursors[share], len(labels)
        for place in range(size * share // len(cursors), size * (share + 1) // len(cursors)):
            later = labels[np.uint64(min(place + _AHEAD, size - 1))]
            prefetch(ordered, own[np.uint64(later)], 1)
            label = np.uint64(labels[np.uint64(place)])
            ordered[np.uint64(own[label])] = place if values is None else values[np.uint64(place)]
            own[label] += 1


def repeated(values: Ints | None, starts: Ints, total: int) -> Ints:
    """Each value from its start on, or with no values each start's number."""
    filled = np.empty(total, np.int64)
    parallel_for(_fill, 2 * total // max(len(starts), 1) + 1, len(starts), values, starts, filled)
    return filled


@host_kernel(allocates=False)
def _fill(first: int, stop: int, values: Ints | None, starts: Ints, filled: Ints) -> None:
    """The first segment reaches back to the first element, and the last on to the last."""
    for segment in range(first, stop):
        end = min(starts[segment + 1], len(filled)) if segment + 1 < len(starts) else len(filled)
        value = segment if values is None else values[segment]
        for place in range(starts[segment] if segment else 0, end):
            filled[np.uint64(place)] = value


def slices(values: Ints, firsts: Ints, starts: Ints, total: int) -> Ints:
    """As `IndexBackend.slices`."""
    joined = np.empty(total, values.dtype)
    parallel_for(
        _copy_slices, 4 * total // len(starts), len(firsts), values, firsts, starts, joined
    )
    return joined


@host_kernel(allocates=False)
def _copy_slices(
    first: int, stop: int, values: Ints, firsts: Ints, starts: Ints, joined: Ints
) -> None:
    for i in range(first, stop):
        shift = firsts[i] - starts[i]
        for place in range(starts[i], starts[i + 1]):
            joined[np.uint64(place)] = values[np.uint64(place + shift)]
