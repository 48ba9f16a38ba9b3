"""Rows as a file holds them, before they are turned into numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nestc_runtime.data.values import CellError
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

Rows = NDArray[np.int64]
Value = TypeVar("Value")


class Cells(Protocol):
    """A grid of cells with a column for each needed input, in their order."""

    @property
    def nbytes(self) -> int: ...

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
        """What `read_column` would give, for those columns that have a faster way."""

    def column(self, rows: Rows, column: int) -> pa.Array: ...

    def locate(self, row: int, column: int) -> str:
        """A cell's file, line and column."""


@dataclass(frozen=True)
class ArrowCells:
    columns: Sequence[pa.Array]
    where: Callable[[int, int], str]  # of a row and a column

    @property
    def nbytes(self) -> int:
        return sum(column.get_total_buffer_size() for column in self.columns)

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
        return {}

    def column(self, rows: Rows, column: int) -> pa.Array:
        return self.columns[column].take(rows)

    def locate(self, row: int, column: int) -> str:
        return self.where(row, column)


@dataclass(frozen=True)
class Chunk:
    """Some rows of a grid."""

    cells: Cells
    rows: Rows
    has_escapes: bool = False  # its text had a backslash before a quote, as Spark writes

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Chunk":
        return replace(self, rows=self.rows[rows])

    def convert(self, column: int, name: str, read: Callable[[pa.Array], Value]) -> Value:
        """What `read` makes of a column's cells. A cell that it refuses is located."""
        try:
            return read(self.cells.column(self.rows, column))
        except CellError as error:
            raise DataError(self.describe(column, name, error)) from None

    def describe(self, column: int, name: str, fault: CellError) -> str:
        return f"{self.cells.locate(int(self.rows[fault.row]), column)} (`{name}`): {fault}"


class DataFile(Protocol):
    """A file whose columns have been matched to the needed inputs."""

    @property
    def names(self) -> Sequence[str] | None:
        """Of its columns; None if it has no header."""

    @property
    def estimated_rows(self) -> int: ...

    def chunks(self) -> Iterator[Chunk]: ...
