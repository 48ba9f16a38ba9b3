"""Reads the needed columns of a Parquet file, a few thousand rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nestc_runtime.data import limits
from nestc_runtime.data.chunk import WHOLE, ArrowCells, Chunk, Part
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.request import ColumnNames, Request
from nestc_runtime.errors import DataError

MAGIC = b"PAR1\x15"  # with the start of a Thrift header
_CHUNK_ROWS = 8192
_CHUNK_BYTES = 1 << 22  # fewer rows are read at a time if they would take more than this
_BUFFER_BYTES = 1 << 18  # for each column; without one, a whole row group is read at once


class ParquetFile:
    is_text = False

    def __init__(self, path: DataPath, request: Request) -> None:
        self._path = path
        with self._opened() as file:
            if file.metadata.num_columns > limits.COLUMNS:
                raise DataError(f"{path}: more columns than the limit of {limits.COLUMNS:,}")
            if max(map(len, file.reader.column_paths), default=0) > limits.NESTING:
                raise DataError(f"{path}: too deeply nested; the limit is {limits.NESTING} levels")
            self.names: list[str] = file.schema_arrow.names
            self.estimated_rows: int = file.metadata.num_rows
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._group_rows: list[int] = [group.num_rows for group in groups]
        self._places = ColumnNames(str(path), self.names, request).places()
        self._read = [self.names[place] for place in self._places]
        for name in self._read:
            if self.names.count(name) > 1:
                raise DataError(f"{path}: several columns are named `{name}`; keep one")

    def part_starts(self, part_bytes: int) -> list[int]:
        groups = max(len(self._group_rows), 1)
        return list(range(0, groups, max(groups * part_bytes // self._path.stat().st_size, 1)))

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]:
        groups = list(range(len(self._group_rows))[part.start : part.stop])
        row, distinct = 1 + sum(self._group_rows[: part.start]), list(dict.fromkeys(self._read))
        with self._opened() as file:
            size = self._chunk_rows(file, groups)
            for rows in file.iter_batches(size, groups, distinct, use_threads=False):
                columns = [rows.column(name) for name in self._read]
                yield Chunk(ArrowCells(columns, partial(self._locate, row)), np.arange(len(rows)))
                row += len(rows)

    def _locate(self, first_row: int, row: int, column: int) -> str:
        return f"{self._path}: row {first_row + row}, column {self._places[column] + 1}"

    def _chunk_rows(self, file: pq.ParquetFile, groups: list[int]) -> int:
        """How many rows fit in a chunk, going by the mean row of the heaviest row group."""
        paths = enumerate(file.reader.column_paths)
        leaves = [leaf for leaf, (name, *_) in paths if name in self._read]
        heaviest = 1
        for group in map(file.metadata.row_group, groups):
            rows = max(group.num_rows, 1)
            sizes = [self._cell_bytes(group.column(leaf), rows) for leaf in leaves]
            heaviest = max(heaviest, sum(sizes))
        return min(max(_CHUNK_BYTES // heaviest, 1), _CHUNK_ROWS)

    def _cell_bytes(self, column: pq.ColumnChunkMetaData, rows: int) -> int:
        values, stored = column.num_values // rows, column.total_uncompressed_size // rows
        if values > limits.CELL_VALUES:
            limit = f"{limits.CELL_VALUES:,} values"
        elif stored > limits.CELL_BYTES and values <= 1:
            limit = f"{limits.CELL_BYTES:,} bytes"
        else:
            return int(max(8 * values, stored))
        name = column.path_in_schema.partition(".list.")[0]
        raise DataError(f"{self._path}: the cells of `{name}` are past the limit of {limit}")

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        path = self._path
        try:
            with (
                pa.OSFile(str(path)) if isinstance(path, Path) else path.open_native() as source,
                pq.ParquetFile(
                    source,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                ) as file,
            ):
                yield file
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{path}: cannot be read as Parquet: {error}") from error
