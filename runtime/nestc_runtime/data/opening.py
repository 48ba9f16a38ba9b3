"""Opens each data file in its format, and sees that it does not change while it is in use.

A file's path may hold some of its columns, as in `logs/day=1/part-0.parquet`.
"""

import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from nestc_runtime.data import parquet
from nestc_runtime.data.blocks import can_be_cut, first_block
from nestc_runtime.data.chunk import WHOLE, Cells, Chunk, DataFile, Part, Rows, Values
from nestc_runtime.data.delimited import DelimitedFile
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.json_lines import JsonLinesFile, is_json_lines
from nestc_runtime.data.layout import Layout, find_layout
from nestc_runtime.data.other_formats import explain_format, refuse_lookalikes
from nestc_runtime.data.request import ColumnNames, Request, column_number
from nestc_runtime.errors import DataError, reporting_os_errors, warn
from nestc_runtime.spec import Input

_HEAD_BYTES = 1 << 12
_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_files(paths: Sequence[DataPath], request: Request) -> list["OpenFile"]:
    """Checks each file's columns, and leaves out those that hold nothing but blank lines."""
    opener = Opener(request, paths)
    files = [file for path in paths if (file := opener.open(path))]
    opener.check_json_keys()
    return files


class Opener:
    """Opens some or all of these files."""

    def __init__(self, request: Request, paths: Sequence[DataPath]) -> None:
        self._request, self._paths = request, paths
        self._layouts: dict[tuple[str, ...], Layout] = {}  # the latest for each set of inputs
        self._json_keys: dict[str, None] = {}
        self._json_path: DataPath | None = None  # the first
        self._from_paths: set[Input] = set()

    def open(self, path: DataPath) -> "OpenFile | None":
        with reporting_os_errors(path, DataError):
            status, head = _status(path), _head(path)
        try:
            file, values = self._with_partitions(path, head, self._request)
        except DataError as error:
            raise (not head.startswith(parquet.MAGIC) and explain_format(path)) or error from None
        if file is None:
            return None
        return OpenFile(path, file, self._request.needed, values, status, zlib.crc32(head))

    def check_json_keys(self) -> None:
        """Any row may lack a key, but one that no file starts with is probably misspelt."""
        paths = iter(self._paths)
        while (lacking := self._lacking_json_keys()) and (path := next(paths, None)):
            first = None if _head(path).startswith(parquet.MAGIC) else first_block(path)
            if first and is_json_lines(first):  # more of it, and perhaps another rank's file
                file = JsonLinesFile(path, self._request, first, can_be_cut=False)
                self._json_keys.update(dict.fromkeys(file.names))
        for declared in lacking:
            absent = self._json_names().describe_absent(declared)
            if declared.missing is None and not declared.is_list:
                raise DataError(absent)
            warn(f"`{declared.name}` is empty in the first rows of every file: {absent}")

    def _lacking_json_keys(self) -> list[Input]:
        if self._json_path is None:
            return []
        names, needed = self._json_names(), self._request.without(self._from_paths).needed
        return [declared for declared in needed if names.find(declared) is None]

    def _json_names(self) -> ColumnNames:
        return ColumnNames(str(self._json_path), list(self._json_keys), self._request)

    def _with_partitions(
        self, path: DataPath, head: bytes, request: Request
    ) -> tuple[DataFile | None, dict[Input, str]]:
        """The file, and the inputs that only its path holds. Its own columns come first."""
        if not (values := partition_values(path, request)):
            return self._in_its_format(path, head, request), {}
        self._from_paths.update(values)
        try:
            file = self._in_its_format(path, head, request.without(values))
        except DataError as error:
            try:  # with no header, it may hold all the inputs
                return self._in_its_format(path, head, request), {}
            except DataError:
                raise error from None
        names = ColumnNames(str(path), (file and file.names) or (), request)
        absent = {each: value for each, value in values.items() if names.find(each) is None}
        if len(absent) < len(values):
            file = self._in_its_format(path, head, request.without(absent))
        return file, absent

    def _in_its_format(self, path: DataPath, head: bytes, request: Request) -> DataFile | None:
        if head.startswith(parquet.MAGIC):
            return parquet.ParquetFile(path, request)
        is_cut = can_be_cut(head) and len(head) == _HEAD_BYTES
        if not (first := first_block(path, is_cut)):
            return None
        if is_json_lines(first):
            file = JsonLinesFile(path, request, first, is_cut)
            self._json_keys.update(dict.fromkeys(file.names))
            self._json_path = self._json_path or path
            return file
        inputs = tuple(each.name for each in (*request.declared, *request.needed))
        if not (inputs in self._layouts and self._layouts[inputs].suits(first)):
            if request.header is None:
                refuse_lookalikes(path, first)
            self._layouts[inputs] = find_layout(path, first, request)
        return DelimitedFile(path, request, self._layouts[inputs], first, is_cut)


@dataclass(frozen=True)
class OpenFile:
    """Its columns were found once, so a file that has changed since must not be read by them."""

    path: DataPath
    file: DataFile
    needed: Sequence[Input]
    from_path: dict[Input, str]
    status: tuple[int, int]
    head: int  # a checksum

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]:
        self._check(with_head=True)
        try:
            for chunk in self.file.chunks(part):
                if isinstance(self.path, Path):  # elsewhere it would cost a request
                    self._check()
                yield with_values(chunk, self.path, self.needed, self.from_path)
        except DataError:
            self._check()
            raise
        self._check()

    def _check(self, with_head: bool = False) -> None:
        try:
            same = _status(self.path) == self.status
            same = same and not (with_head and zlib.crc32(_head(self.path)) != self.head)
        except FileNotFoundError:
            same = False
        except OSError as error:
            raise DataError(f"{self.path}: {error.strerror or error}") from error
        if not same:
            raise DataError(
                f"{self.path}: the file has changed since this run first opened it; "
                "write new rows to a new file"
            )


def _status(path: DataPath) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _head(path: DataPath) -> bytes:
    with path.open("rb") if isinstance(path, Path) else path.open_native() as file:
        return bytes(file.read(_HEAD_BYTES))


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
