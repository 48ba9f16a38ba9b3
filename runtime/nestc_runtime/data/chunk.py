"""Rows as a file holds them. Each rank turns only its own into numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nestc_runtime.data.columns import read_column
from nestc_runtime.data.values import CellError
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

Rows = NDArray[np.int64]
Value = TypeVar("Value")


class Cells(Protocol):
    """A grid of cells with a column for each needed input, in their order."""

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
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
        done = self.cells.parse_fast_path(self.rows, inputs)
        return [
            done[column]
            if column in done
            else self.convert(column, declared.name, partial(read_column, declared=declared))
            for column, declared in enumerate(inputs)
        ]

    def convert(self, column: int, name: str, read: Callable[[pa.Array], Value]) -> Value:
        """What `read` makes of a column's cells. A cell that it refuses is located."""
        try:
            return read(self.cells.column(self.rows, column))
        except CellError as error:
            where = self.cells.locate(int(self.rows[error.row]), column)
            raise DataError(f"{where} (`{name}`): {error}") from None


class DataFile(Protocol):
    """A file whose columns have been matched to the needed inputs."""

    estimated_rows: int

    def chunks(self) -> Iterator[Chunk]: ...
