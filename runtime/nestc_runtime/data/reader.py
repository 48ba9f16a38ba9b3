"""Streams a rank's share of each global batch from data files.

Rows are handled a window at a time. A window is a whole number of global batches, and its size
depends only on the program, so that a shuffle is the same for any format and number of ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.data.chunk import Chunk, Values, joined
from nestc_runtime.data.converter import Converter
from nestc_runtime.data.files import find_files
from nestc_runtime.data.opening import open_files
from nestc_runtime.data.paths import Sources, describe
from nestc_runtime.data.request import Request
from nestc_runtime.data.shares import Batch, Share
from nestc_runtime.errors import NoDataError
from nestc_runtime.spec import Input

WINDOW_VALUES = 1 << 19
SHUFFLE_VALUES = 1 << 23
_HELD_BYTES = 24  # the most that a window holds for each of its values

_Piece: TypeAlias = Chunk | pa.RecordBatch  # rows as the file holds them, or converted
_Column: TypeAlias = Values | pa.Array


class FileData:
    """The rows of a file, folder or glob, or of a list of those. Making one checks their columns.

    `declared` is all of the program's inputs, which gives the order of a file with no header;
    `needed` is those to read. Rows come in file order unless there is a `shuffle_seed`.
    `header` says whether text files have one, and with `quotes` off, `"` is text. With
    `for_prediction`, a line of bare separators is a row if every needed input has `missing`.
    """

    def __init__(
        self,
        source: Sources,
        declared: Sequence[Input],
        needed: Sequence[Input],
        share: Share,
        shuffle_seed: int | None = None,
        *,
        header: bool | None = None,
        quotes: bool = True,
        for_prediction: bool = False,
    ) -> None:
        self._needed = needed
        self._share = share
        self._seed = shuffle_seed
        self._row_values = max(sum(each.size for each in needed), 1)
        self._converter = Converter(needed)
        keeps_empty_rows = for_prediction and all(each.missing is not None for each in needed)
        self.request = Request(declared, needed, header, quotes, keeps_empty_rows)
        self.paths = find_files(source)
        if not self._open():
            raise NoDataError(f"{describe(source)}: there are no rows")

    @property
    def window_rows(self) -> int:
        """With the seed, this settles the order of a shuffled epoch."""
        values = WINDOW_VALUES if self._seed is None else SHUFFLE_VALUES
        return max(values // (self._share.batch * self._row_values), 1) * self._share.batch

    def warn_of_changed_keys(self) -> None:
        """For a model that nestc 0.1.0 trained, which gave a few kinds of cells other keys."""
        self._converter.warn_of_changed_keys()

    def estimated_steps(self) -> int:
        return -(-self._estimated_rows // self._share.batch)

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        random = self._random(epoch)
        files = [self._files[place] for place in order_of(len(self._files), random)]
        size, window_rows = self._share.batch, self.window_rows
        windows_done, start = divmod(start, window_rows // size)
        for _ in range(windows_done if random else 0):
            order_of(window_rows, random)
        chunks = (chunk for file in files for chunk in file.chunks())
        pieces = map(self._compact, joined(_after(chunks, windows_done * window_rows)))
        for window in _windows(pieces, window_rows):
            order = order_of(sum(map(len, window)), random)
            batches = [order[first : first + size] for first in range(0, len(order), size)]
            if wanted := batches[start:]:
                yield from self._read(window, [self._mine(rows) for rows in wanted])
            start = 0

    def _open(self) -> bool:
        """Checks each file's columns, and says whether there is any row."""
        self._files = open_files(self.paths, self.request)
        self._estimated_rows = sum(each.file.estimated_rows for each in self._files)
        self.has_headers = all(each.file.names is not None for each in self._files)
        return any(len(chunk) for file in self._files for chunk in file.chunks())

    def _random(self, epoch: int) -> np.random.Generator | None:
        """It orders the files, and then each window."""
        return None if self._seed is None else np.random.default_rng([self._seed, epoch])

    def _compact(self, chunk: Chunk) -> _Piece:
        """A chunk that is much larger than its values, as with long lists, is not held as it is."""
        if chunk.cells.nbytes <= _HELD_BYTES * self._row_values * len(chunk):
            return chunk
        return pa.record_batch(self._converter.read(chunk), [each.name for each in self._needed])

    def _values(self, piece: _Piece, rows: NDArray[np.bool_]) -> list[_Column]:
        if isinstance(piece, Chunk):
            return self._converter.read(piece[rows])
        return list(piece.filter(rows).columns)

    def _mine(self, rows: Ints) -> Ints:
        places = self._share.of(len(rows))
        return rows[places.start : places.stop]

    def _read(self, window: list[_Piece], shares: list[Ints]) -> Iterator[Batch]:
        """Converts the rows of the given shares, and no others. Empties `window`."""
        rows = np.concatenate(shares)
        ends = np.cumsum([len(chunk) for chunk in window])
        mine = np.zeros(ends[-1], np.bool_)
        mine[rows] = True
        parts = [self._values(window.pop(0), own) for own in np.split(mine, ends[:-1])]
        order = None if self._seed is None else np.cumsum(mine)[rows] - 1
        columns = (
            _joined(pieces, declared, order)
            for declared, *pieces in zip(self._needed, *parts, strict=True)
        )
        return self._as_batches(columns, [len(share) for share in shares])

    def _as_batches(self, columns: Iterable[_Column], sizes: list[int]) -> Iterator[Batch]:
        bounds = starts_of(np.array(sizes, np.int64))
        split = {
            declared.name: _split(column, declared, bounds)
            for declared, column in zip(self._needed, columns, strict=True)
        }
        return (dict(zip(split, each, strict=True)) for each in zip(*split.values(), strict=True))


def order_of(count: int, random: np.random.Generator | None) -> Ints:
    return np.arange(count) if random is None else random.permutation(count)


def _after(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """Without their first rows."""
    for chunk in chunks:
        if rows < len(chunk):
            yield chunk[rows:] if rows else chunk
        rows = max(rows - len(chunk), 0)


def _windows(chunks: Iterable[_Piece], rows: int) -> Iterator[list[_Piece]]:
    """Cuts the chunks into runs of that many rows, and a last one that may be shorter."""
    window, room = [], rows
    for chunk in chunks:
        while len(chunk) >= room:
            window.append(chunk[:room])
            yield window
            window, chunk, room = [], chunk[room:], rows
        if len(chunk):
            window.append(chunk)
            room -= len(chunk)
    if window:
        yield window


def _joined(pieces: Sequence[_Column], declared: Input, order: Ints | None) -> _Column:
    is_one = declared.kind in ("id", "float")
    column = np.concatenate(pieces) if is_one else pa.concat_arrays(pieces)
    return column if order is None else column.take(order)


def _split(
    column: _Column, declared: Input, bounds: Ints
) -> Iterable[torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
    if isinstance(column, np.ndarray) or declared.kind in ("id", "float"):
        return _tensors(np.asarray(column), bounds)
    values = column.flatten().to_numpy()
    if declared.kind == "floats":
        return _tensors(values.reshape(-1, declared.size), bounds)
    offsets = column.offsets.to_numpy()
    tokens = _tensors(values, offsets[bounds] - offsets[0])
    return zip(tokens, _tensors(np.diff(offsets), bounds), strict=True)


def _tensors(values: NDArray[np.generic], bounds: Ints) -> Iterator[torch.Tensor]:
    """Made as they are needed: thousands of live tensors would keep the garbage collector busy."""
    own = np.require(values, requirements="W")  # Arrow's memory is read-only
    return (torch.from_numpy(own[start:stop]) for start, stop in pairwise(bounds.tolist()))
