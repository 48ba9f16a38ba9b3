"""Rows as a file holds them. Each rank turns only its own into numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nestc_runtime.data.columns import read_column
from nestc_runtime.data.values import CellError
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

Rows = NDArray[np.int64]


class Cells(Protocol):
    """A grid of cells with a column for each needed input, in their order."""

    def quickly(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
        """What `read_column` would give, for those columns that have a faster way."""

    def column(self, rows: Rows, column: int) -> pa.Array: ...

    def locate(self, row: int, column: int) -> str:
        """A cell's file, line and column."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of a grid."""

    cells: Cells
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Chunk":
        return replace(self, rows=self.rows[rows])

    def read(self, inputs: Sequence[Input]) -> list[pa.Array]:
        done = self.cells.quickly(self.rows, inputs)
        return [
            done[column] if column in done else self._read(column, declared)
            for column, declared in enumerate(inputs)
        ]

    def _read(self, column: int, declared: Input) -> pa.Array:
        try:
            return read_column(self.cells.column(self.rows, column), declared)
        except CellError as error:
            where = self.cells.locate(int(self.rows[error.row]), column)
            raise DataError(f"{where} (`{declared.name}`): {error}") from None


class DataFile(Protocol):
    """A file whose columns have been matched to the needed inputs."""

    estimated_rows: int

    def chunks(self) -> Iterator[Chunk]: ...
