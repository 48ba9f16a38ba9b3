"""Reads the needed columns of a Parquet file, a few thousand rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nestc_runtime.data.chunk import Chunk, Rows
from nestc_runtime.data.names import find_columns
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_CHUNK_ROWS = 8192
_BUFFER_BYTES = 1 << 18  # for each column; without one, a whole row group is read at once


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"  # the magic, and the start of a Thrift header
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error


class ParquetFile:
    def __init__(self, path: Path, needed: Sequence[Input]) -> None:
        self._path = path
        with self._opened() as file:
            names = file.schema_arrow.names
            self.estimated_rows: int = file.metadata.num_rows
        self._places = find_columns(str(path), names, needed)
        self._names = [names[place] for place in self._places]

    def chunks(self) -> Iterator[Chunk]:
        row = 1
        with self._opened() as file:
            for rows in file.iter_batches(_CHUNK_ROWS, columns=self._names, use_threads=False):
                columns = [rows.column(name) for name in self._names]
                yield Chunk(_Cells(self._path, self._places, columns, row), np.arange(len(rows)))
                row += len(rows)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self._path,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self._path}: cannot be read as Parquet: {error}") from error


@dataclass(frozen=True)
class _Cells:
    path: Path
    places: tuple[int, ...]  # of each column in the file
    columns: Sequence[pa.Array]
    first_row: int

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
        return {}

    def column(self, rows: Rows, column: int) -> pa.Array:
        return self.columns[column].take(rows)

    def locate(self, row: int, column: int) -> str:
        return f"{self.path}: row {self.first_row + row}, column {self.places[column] + 1}"
