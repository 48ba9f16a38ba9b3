"""Streams a rank's share of each global batch from Parquet or delimited files.

Rows are handled a window at a time. A window is a whole number of global batches, and its size
depends only on the program, so that a shuffle is the same for any format and number of ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from nestc_runtime.data.chunk import Chunk, DataFile
from nestc_runtime.data.delimited import open_delimited
from nestc_runtime.data.files import Sources, describe, find_files
from nestc_runtime.data.parquet import ParquetFile, is_parquet
from nestc_runtime.data.shares import Batch, Share
from nestc_runtime.errors import NoDataError
from nestc_runtime.spec import Input

WINDOW_VALUES = 1 << 19
SHUFFLE_VALUES = 1 << 23


class FileData:
    """The rows of a file, folder or glob, or of a list of those. Making one checks their columns.

    `declared` is all of the program's inputs, which gives the order of a file with no header;
    `needed` is those to read. Rows come in file order unless there is a `shuffle_seed`.
    """

    def __init__(
        self,
        source: Sources,
        declared: Sequence[Input],
        needed: Sequence[Input],
        share: Share,
        shuffle_seed: int | None = None,
    ) -> None:
        self._needed = needed
        self._share = share
        self._seed = shuffle_seed
        opened = (open_file(path, declared, needed) for path in find_files(source))
        self._files = [file for file in opened if file]
        if not any(len(chunk) for file in self._files for chunk in file.chunks()):
            raise NoDataError(f"{describe(source)}: there are no rows")

    def estimated_steps(self) -> int:
        return -(-sum(file.estimated_rows for file in self._files) // self._share.batch)

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        random = None if self._seed is None else np.random.default_rng([self._seed, epoch])
        files = [self._files[place] for place in _order(len(self._files), random)]
        chunks = (chunk for file in files for chunk in file.chunks())
        size = self._share.batch
        for window in _windows(chunks, self.window_rows):
            order = _order(sum(map(len, window)), random)
            batches = [order[first : first + size] for first in range(0, len(order), size)]
            if wanted := batches[start:]:
                yield from self._read(window, [self._mine(rows) for rows in wanted])
            start = max(start - len(batches), 0)

    @property
    def window_rows(self) -> int:
        """A shuffle is the same only as long as this is."""
        return self._window_batches() * self._share.batch

    def _window_batches(self) -> int:
        values = WINDOW_VALUES if self._seed is None else SHUFFLE_VALUES
        return max(values // (self._share.batch * sum(each.size for each in self._needed)), 1)

    def _mine(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        places = self._share.of(len(rows))
        return rows[places.start : places.stop]

    def _read(self, window: list[Chunk], shares: list[NDArray[np.int64]]) -> Iterator[Batch]:
        """Converts the rows of the given shares, and no others. Empties `window`."""
        rows = np.concatenate(shares)
        ends = np.cumsum([len(chunk) for chunk in window])
        mine = np.zeros(ends[-1], np.bool_)
        mine[rows] = True
        parts = [window.pop(0)[own].read(self._needed) for own in np.split(mine, ends[:-1])]
        order = None if self._seed is None else pa.array(np.cumsum(mine)[rows] - 1)
        sizes = [len(share) for share in shares]
        columns = {
            declared.name: _split(_joined(pieces, order), declared, sizes)
            for declared, *pieces in zip(self._needed, *parts, strict=True)
        }
        del parts
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def open_file(path: Path, declared: Sequence[Input], needed: Sequence[Input]) -> DataFile | None:
    if is_parquet(path):
        return ParquetFile(path, needed)
    return open_delimited(path, declared, needed)


def _order(count: int, random: np.random.Generator | None) -> NDArray[np.int64]:
    return np.arange(count) if random is None else random.permutation(count)


def _windows(chunks: Iterable[Chunk], rows: int) -> Iterator[list[Chunk]]:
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


def _joined(pieces: list[pa.Array], order: pa.Array | None) -> pa.Array:
    column = pa.concat_arrays(pieces)
    return column if order is None else column.take(order)


def _split(
    column: pa.Array, declared: Input, sizes: list[int]
) -> Iterable[torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
    if declared.kind in ("id", "float"):
        return _tensor(column).split_with_sizes(sizes)
    values = _tensor(column.flatten())
    if declared.kind == "floats":
        return values.view(-1, declared.size).split_with_sizes(sizes)
    tokens = np.diff(column.offsets.to_numpy()[np.cumsum([0, *sizes])]).tolist()
    lengths = _tensor(column.value_lengths())
    return zip(values.split_with_sizes(tokens), lengths.split_with_sizes(sizes), strict=True)


def _tensor(values: pa.Array) -> torch.Tensor:
    return torch.from_numpy(values.to_numpy().copy())
