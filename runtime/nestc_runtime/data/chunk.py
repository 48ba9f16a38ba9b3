"""Rows as a file holds them, before they are turned into numbers."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nestc_runtime.data.values import CellError
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

Rows = NDArray[np.int64]
Values = NDArray[np.generic]  # one for each row
Value = TypeVar("Value")
JOINED_BYTES = 1 << 18


class Cells(Protocol):
    """A grid of cells with a column for each needed input, in their order."""

    @property
    def nbytes(self) -> int: ...

    @property
    def types(self) -> Hashable:
        """Equal for grids whose columns can be joined."""

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, Values]:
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

    @property
    def types(self) -> Hashable:
        return tuple(column.type for column in self.columns)

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, Values]:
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


def joined(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The same rows in fewer chunks. Converting one costs much the same however small it is."""
    parts: list[Chunk] = []
    size = 0
    for chunk in chunks:
        size += (nbytes := chunk.cells.nbytes)
        if parts and (size > JOINED_BYTES or chunk.cells.types != parts[0].cells.types):
            yield _join(parts)
            parts, size = [], nbytes
        parts.append(chunk)
    if parts:
        yield _join(parts)


def _join(parts: list[Chunk]) -> Chunk:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])
    has_escapes = any(part.has_escapes for part in parts)
    return Chunk(_JoinedCells(parts, starts), np.arange(starts[-1]), has_escapes)


@dataclass(frozen=True)
class _JoinedCells:
    parts: list[Chunk]
    starts: Rows

    @property
    def nbytes(self) -> int:
        return sum(part.cells.nbytes for part in self.parts)

    @property
    def types(self) -> Hashable:
        return self.parts[0].cells.types

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, Values]:
        done = [cells.parse_fast_path(own, inputs) for cells, own in self._divided(rows)]
        columns = set(done[0]).intersection(*done)
        return {column: np.concatenate([each[column] for each in done]) for column in columns}

    def column(self, rows: Rows, column: int) -> pa.Array:
        return pa.concat_arrays([cells.column(own, column) for cells, own in self._divided(rows)])

    def locate(self, row: int, column: int) -> str:
        ((cells, own),) = self._divided(np.array([row]))
        return cells.locate(int(own[0]), column)

    def _divided(self, rows: Rows) -> list[tuple[Cells, Rows]]:
        """Rows, which are in order, as those of the parts that hold them; at least one part."""
        shares = zip(
            self.parts,
            np.split(rows, rows.searchsorted(self.starts[1:-1])),
            self.starts,
            strict=False,
        )
        found = [(part.cells, part.rows[own - start]) for part, own, start in shares if len(own)]
        return found or [(self.parts[0].cells, rows)]


class Part(NamedTuple):
    """Of a file: the lines that start within these bytes, or these row groups."""

    start: int = 0
    stop: int | None = None


WHOLE = Part()


class DataFile(Protocol):
    """A file whose columns have been matched to the needed inputs."""

    estimated_rows: int
    is_text: bool

    @property
    def names(self) -> Sequence[str] | None:
        """Of its columns; None if it has no header."""

    def part_starts(self, part_bytes: int) -> list[int]:
        """Where it can be cut into parts of about that size, from 0."""

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]: ...
