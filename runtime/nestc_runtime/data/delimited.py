"""Reads the needed columns of delimited text.

A kernel splits a block in which each line is one well-formed row, which is nearly every block.
Any other goes through Python's csv module, a row at a time.
"""

import re
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from nestc_runtime.data import scan
from nestc_runtime.data.blocks import Block, first_block, holds_only, locate_line, read_blocks
from nestc_runtime.data.chunk import WHOLE, Chunk, Part, Rows, Values
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.layout import Layout, drops_empty_cells, sample_records
from nestc_runtime.data.numbers import ambiguous, doubtful_point, has_thousands_points
from nestc_runtime.data.records import COLONS, SPACES, Record, split_records
from nestc_runtime.data.request import Request
from nestc_runtime.data.values import refuse_thousands_points, text_buffers
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_THREE_DECIMALS = re.compile(rb"\.(?<![^0-9]0\.)[0-9]{3}(?![0-9])")


class DelimitedFile:
    is_text = True

    def __init__(
        self, path: DataPath, request: Request, layout: Layout, first: Block, can_be_cut: bool
    ) -> None:
        self._can_be_cut = can_be_cut and layout.first_line <= 2  # so the first part has the header
        self._path, self._request, self._layout = path, request, layout
        self._kept = sorted(set(layout.places))
        self._grouped = self._columns_with_thousands_points(first)
        self.names = layout.header.cells if layout.header else None
        self.estimated_rows = max(round(first.count / first.progress) - layout.first_line + 1, 0)

    def part_starts(self, part_bytes: int) -> list[int]:
        return list(range(0, self._path.stat().st_size, part_bytes)) if self._can_be_cut else [0]

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]:
        layout = self._layout
        with closing(read_blocks(self._path, part)) as blocks:
            for block in blocks:
                block = block if part.start else block.from_line(layout.first_line)
                block = self._without_blank_end(block)
                if not block.count:
                    continue
                plain = self._split_plain(block)
                cells, lines = plain or self._split_any(block, blocks)
                grid = _TextCells(self._path, part, layout.places, self._kept, cells, lines)
                chunk = Chunk(grid, np.arange(len(lines)), not plain and b'\\"' in block.text)
                for column in self._grouped:
                    name = self._request.needed[column].name
                    chunk.convert(column, name, refuse_thousands_points)
                yield chunk

    def _without_blank_end(self, block: Block) -> Block:
        """A spreadsheet may save a million lines of bare separators after its last row."""
        delimiter = "" if self._request.keeps_empty_rows else self._layout.dialect.delimiter
        blank, text = f" \n{delimiter}".encode(), block.text
        if text[text.rfind(b"\n", 0, -1) + 1 :].strip(blank):
            return block
        if holds_only(blank, text):
            return replace(block, text=b"", count=0)
        end = text.index(b"\n", len(text.rstrip(blank))) + 1
        if b'"' in text:  # the blank lines may be in a quoted cell
            return block
        return replace(block, text=text[:end], count=block.count - text.count(b"\n", end))

    def _split_plain(self, block: Block) -> tuple[pa.StringArray, Rows] | None:
        layout, (separator, quotes) = self._layout, self._layout.dialect
        if separator == SPACES or (layout.header and layout.header.text.encode() in block.text):
            return None
        delimiter, quote = layout.dialect.delimiter.encode(), scan.QUOTE if quotes else -1
        data = block.text.replace(COLONS.encode(), delimiter) if separator == COLONS else block.text
        text = np.frombuffer(data, np.uint8)
        wanted = np.zeros(layout.most, np.bool_)
        wanted[self._kept] = True
        cells = np.empty(len(text), np.uint8)
        offsets = np.zeros(block.count * len(self._kept) + 1, np.int32)
        if not scan.split_lines(
            text, delimiter[0], quote, wanted, layout.least, cells, offsets[1:]
        ):
            return None
        cells.resize(offsets[-1], refcheck=False)  # a shuffle holds many blocks
        array = pa.StringArray.from_buffers(len(offsets) - 1, *map(pa.py_buffer, (offsets, cells)))
        return array, block.first_line + np.arange(block.count)

    def _split_any(self, block: Block, later: Iterator[Block]) -> tuple[pa.StringArray, Rows]:
        cells, lines = [], []
        for record in filter(self._is_row, self._records(block, later)):
            cells += self._kept_cells(record)
            lines.append(record.line)
        return pa.array(cells, pa.string()), np.array(lines, np.int64)

    def _records(self, block: Block, later: Iterator[Block]) -> Iterator[Record]:
        """The records of a block, and of the next if a quoted cell runs on into it."""
        pending = deque(block.lines())

        def lines() -> Iterator[str]:
            while pending:
                yield pending.popleft()
                if not pending and (following := next(later, None)):
                    pending.extend(following.lines())

        for record in split_records(self._path, lines(), self._layout.dialect, block.first_line):
            yield record
            if not pending:
                return

    def _is_row(self, record: Record) -> bool:
        layout = self._layout
        if any(record.cells):
            return not (layout.header and record.text == layout.header.text)
        if layout.least == 1 and record.text.strip() == '""':
            return True  # how a file of one column writes an empty cell
        return self._request.keeps_empty_rows and len(record.cells) >= max(layout.least, 2)

    def _kept_cells(self, row: Record) -> list[str]:
        layout, count = self._layout, len(row.cells)
        if any(row.cells[layout.most :]):
            hint = "a cell that holds the separator needs quotes"
        elif count < layout.least and not self._drops_empty_cells:
            hint = "the row is cut short, or a cell is left out"
        else:
            return [row.cells[place] if place < count else "" for place in self._kept]
        where = f"{self._path}:{row.line}"
        raise DataError(f"{where}: expected {layout.least} cells, found {count}; {hint}")

    @cached_property
    def _drops_empty_cells(self) -> bool:
        first = first_block(self._path)
        return drops_empty_cells(self._first_rows(first) if first else [], self._layout.least)

    def _first_rows(self, first: Block) -> list[Record]:
        records = sample_records(self._path, first, self._layout.dialect)
        return [record for record in records if record.line >= self._layout.first_line]

    def _columns_with_thousands_points(self, first: Block) -> list[int]:
        """Alone, 1.234 is a decimal. Only the cells around it can show that it may not be."""
        if not _THREE_DECIMALS.search(first.text):
            return []
        sample, columns = self._first_rows(first), []
        seen = any(has_thousands_points(cell) for row in sample for cell in row.cells)
        for column, declared in enumerate(self._request.needed):
            if declared.kind != "float" or declared.positive:
                continue
            place = self._layout.places[column]
            rows = [row for row in sample if place < len(row.cells)]
            cells = [row.cells[place] for row in rows]
            if cell := doubtful_point(cells, seen):
                where = f"{self._path}:{rows[cells.index(cell)].line}: column {place + 1}"
                raise DataError(f"{where} (`{declared.name}`): `{cell}` {ambiguous('.')}")
            if any(map(has_thousands_points, cells)):
                columns.append(column)
        return columns


@dataclass(frozen=True)
class _TextCells:
    path: DataPath
    part: Part
    places: tuple[int, ...]  # of each column in the file; several may be the same
    kept: list[int]  # the distinct places, in order
    cells: pa.StringArray  # row after row, one for each kept place
    lines: Rows

    @property
    def nbytes(self) -> int:
        return int(self.cells.get_total_buffer_size())

    @property
    def types(self) -> Hashable:
        return "text"

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, Values]:
        columns = [self.places.index(place) for place in self.kept]
        ways = np.array([_way(inputs[column]) for column in columns], np.int64)
        missing = np.array([inputs[column].missing for column in columns], np.float64)
        ids = np.empty((len(columns), len(rows)), np.int64)
        floats = np.empty(ids.shape, np.float32)
        scan.read_plain(*text_buffers(self.cells), rows, ways, missing, ids, floats)
        return {
            column: floats[place] if way == scan.AS_FLOAT else ids[place]
            for place, (column, way) in enumerate(zip(columns, ways.tolist(), strict=True))
            if way != scan.UNREAD
        }

    def column(self, rows: Rows, column: int) -> pa.Array:
        return self.cells.take(rows * len(self.kept) + self.kept.index(self.places[column]))

    def locate(self, row: int, column: int) -> str:
        line = locate_line(self.path, self.part, self.lines[row])
        return f"{line}: column {self.places[column] + 1}"


def _way(declared: Input) -> int:
    if declared.positive or abs(declared.missing or 0) > 2**53:  # the scan takes it as a float
        return scan.UNREAD
    if declared.kind == "id":
        return scan.AS_ID if declared.hash is None else scan.AS_KEY
    return scan.AS_FLOAT if declared.kind == "float" else scan.UNREAD
