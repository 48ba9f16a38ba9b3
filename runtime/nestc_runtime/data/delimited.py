"""Reads the needed columns of delimited text.

A kernel splits a block in which each line is one well-formed row, which is nearly every block.
Any other goes through Python's csv module, a row at a time.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from nestc_runtime.data import scan
from nestc_runtime.data.blocks import Block, read_blocks
from nestc_runtime.data.chunk import Chunk, Rows
from nestc_runtime.data.layout import Layout, find_layout
from nestc_runtime.data.records import SPACES, Record, split_records
from nestc_runtime.data.values import text_buffers
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input


def open_delimited(
    path: Path, declared: Sequence[Input], needed: Sequence[Input]
) -> "DelimitedFile | None":
    """None if the file holds nothing but blank lines."""
    with closing(read_blocks(path)) as blocks:
        for block in blocks:
            if layout := find_layout(path, block, declared, needed):
                return DelimitedFile(path, layout, round(block.count / block.progress))
    return None


class DelimitedFile:
    def __init__(self, path: Path, layout: Layout, estimated_lines: int) -> None:
        self._path = path
        self._layout = layout
        self._kept = sorted(layout.places)
        self.estimated_rows = max(estimated_lines - layout.first_line + 1, 0)

    def chunks(self) -> Iterator[Chunk]:
        with closing(read_blocks(self._path)) as blocks:
            for block in blocks:
                block = block.from_line(self._layout.first_line)
                cells, lines = self._split_plain(block) or self._split_any(block, blocks)
                grid = _TextCells(self._path, self._layout.places, cells, lines)
                yield Chunk(grid, np.arange(len(lines)))

    def _split_plain(self, block: Block) -> tuple[pa.StringArray, Rows] | None:
        layout = self._layout
        if layout.separator == SPACES or (layout.header and layout.header.encode() in block.text):
            return None
        text = np.frombuffer(block.text, np.uint8)
        wanted = np.isin(np.arange(layout.most), layout.places)
        cells = np.empty(len(text), np.uint8)
        offsets = np.zeros(block.count * len(layout.places) + 1, np.int32)
        separator = ord(layout.separator)
        if not scan.split_lines(text, separator, wanted, layout.least, cells, offsets[1:]):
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

        for record in split_records(self._path, lines(), self._layout.separator, block.first_line):
            yield record
            if not pending:
                return

    def _is_row(self, record: Record) -> bool:
        if self._layout.least == 1 and record.text.strip() == '""':
            return True  # how a file of one column writes an empty cell
        return any(record.cells) and record.text != self._layout.header

    def _kept_cells(self, row: Record) -> list[str]:
        layout, count = self._layout, len(row.cells)
        if any(row.cells[layout.most :]):
            hint = "a cell that holds the separator needs quotes"
        elif count < layout.least and not layout.trimmed:
            hint = "the row is cut short, or a cell is left out"
        else:
            return [row.cells[place] if place < count else "" for place in self._kept]
        where = f"{self._path}:{row.line}"
        raise DataError(f"{where}: expected {layout.least} cells, found {count}; {hint}")


@dataclass(frozen=True)
class _TextCells:
    path: Path
    places: tuple[int, ...]  # of each column in the file
    cells: pa.StringArray  # row after row, each in the file's order
    lines: Rows

    def parse_fast_path(self, rows: Rows, inputs: Sequence[Input]) -> dict[int, pa.Array]:
        columns = np.argsort(self.places).tolist()
        ways = np.array([_way(inputs[column]) for column in columns], np.int64)
        missing = np.array([inputs[column].missing for column in columns], np.float64)
        ids = np.empty((len(columns), len(rows)), np.int64)
        floats = np.empty(ids.shape, np.float32)
        scan.read_plain(*text_buffers(self.cells), rows, ways, missing, ids, floats)
        return {
            column: pa.array(floats[place] if ways[place] == scan.AS_FLOAT else ids[place])
            for place, column in enumerate(columns)
            if ways[place] != scan.UNREAD
        }

    def column(self, rows: Rows, column: int) -> pa.Array:
        place = sorted(self.places).index(self.places[column])
        return self.cells.take(rows * len(self.places) + place)

    def locate(self, row: int, column: int) -> str:
        return f"{self.path}:{self.lines[row]}: column {self.places[column] + 1}"


def _way(declared: Input) -> int:
    if abs(declared.missing or 0) > 2**53:  # the scan takes it as a float
        return scan.UNREAD
    if declared.kind == "id":
        return scan.AS_ID if declared.hash is None else scan.AS_KEY
    return scan.AS_FLOAT if declared.kind == "float" else scan.UNREAD
