"""Columns that a file's path holds, as in `logs/day=1/part-0.parquet`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

import pyarrow as pa

from nestc_runtime.data.chunk import WHOLE, Cells, Chunk, DataFile, Part, Rows, Values
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.names import ColumnNames, column_number
from nestc_runtime.data.request import Request
from nestc_runtime.spec import Input

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(path: DataPath, request: Request) -> dict[Input, str]:
    """For each input that a folder on the path names."""
    folders = (part.split("=", 1) for part in path.parts[:-1] if "=" in part)
    if not (values := {unquote(name): unquote(value) for name, value in folders}):
        return {}
    names, texts = ColumnNames(str(path), list(values), request), list(values.values())
    inputs = dict.fromkeys([*request.declared, *request.needed])
    places = {each: names.find(each) for each in inputs if not column_number(each)}
    return {each: texts[place] for each, place in places.items() if place is not None}


def _cell(value: str) -> pa.StringScalar:
    return pa.scalar(b"" if value == _NULL else value.encode(errors="replace"), pa.string())


class PartitionedFile:
    """`file` has the needed inputs that are not among `values`."""

    def __init__(
        self, path: DataPath, file: DataFile, needed: Sequence[Input], values: Mapping[Input, str]
    ) -> None:
        self._path, self._file = path, file
        self._values = {n: _cell(values[each]) for n, each in enumerate(needed) if each in values}
        self._in_file = [n for n, each in enumerate(needed) if each not in values]
        self.names, self.estimated_rows, self.is_text = (
            file.names,
            file.estimated_rows,
            file.is_text,
        )

    def part_starts(self, part_bytes: int) -> list[int]:
        return self._file.part_starts(part_bytes)

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]:
        for chunk in self._file.chunks(part):
            yield replace(chunk, cells=_Cells(self._path, chunk.cells, self._in_file, self._values))


@dataclass(frozen=True)
class _Cells:
    path: DataPath
    cells: Cells
    in_file: list[int]  # the columns that `cells` has
    values: dict[int, pa.StringScalar]  # of the others

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes

    @property
    def types(self) -> Hashable:
        return self.cells.types, tuple(self.in_file)

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, Values]:
        done = self.cells.parse_fast_path(rows, [inputs[column] for column in self.in_file])
        return {self.in_file[column]: values for column, values in done.items()}

    def column(self, rows: Rows, column: int) -> pa.Array:
        if column not in self.values:
            return self.cells.column(rows, self.in_file.index(column))
        return pa.repeat(self.values[column], len(rows))

    def locate(self, row: int, column: int) -> str:
        if column not in self.values:
            return self.cells.locate(row, self.in_file.index(column))
        return f"{self.path}: its folder's name"
