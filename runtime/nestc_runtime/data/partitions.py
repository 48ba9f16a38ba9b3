"""Columns that a file's path holds, as in `logs/day=1/part-0.parquet`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

import pyarrow as pa

from nestc_runtime.data.chunk import Cells, Chunk, Rows, Values
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.request import ColumnNames, Request, column_number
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


def with_values(
    chunk: Chunk, path: DataPath, needed: Sequence[Input], values: Mapping[Input, str]
) -> Chunk:
    """`chunk` has the needed inputs that are not among `values`."""
    cells = {n: _cell(values[each]) for n, each in enumerate(needed) if each in values}
    in_file = [n for n in range(len(needed)) if n not in cells]
    return replace(chunk, cells=_Cells(path, chunk.cells, in_file, cells)) if cells else chunk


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
