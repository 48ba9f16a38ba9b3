"""Works out a text file's separator, header and columns from its first lines."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode

from nestc_runtime.data.blocks import Block
from nestc_runtime.data.names import find_columns, plain
from nestc_runtime.data.numbers import ambiguous, doubtful_point, has_thousands_points, is_number
from nestc_runtime.data.records import SEPARATORS, Record, split_records, unclosed_quote
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

SAMPLE_LINES = 200
Samples = dict[str, list[Record]]  # the records that are not blank, under each separator


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of the data
    header: str | None  # as written; files joined with `cat` repeat it
    places: tuple[int, ...]  # of the needed inputs
    least: int  # a row has at least this many cells,
    most: int  # and any after this many are empty
    trimmed: bool  # the writer leaves out empty cells at the end of a row


def find_layout(
    path: Path, block: Block, declared: Sequence[Input], needed: Sequence[Input]
) -> Layout | None:
    """The layout of a file that starts with this block, or None if the block is blank."""
    if block.text.isspace():
        return None
    line = block.first_line + block.text.count(b"\n", 0, -len(block.text.lstrip()))
    lines = list(islice(block.from_line(line).lines(), SAMPLE_LINES))
    samples = {separator: _sample(path, lines, separator, line) for separator in SEPARATORS}
    if header := _find_header(samples, declared, needed):
        separator, place = header
        layout = _with_header(path, separator, samples[separator], place, needed)
    else:
        separator = max(samples, key=lambda each: _headerless_score(samples[each], len(declared)))
        if not samples[separator]:
            raise unclosed_quote(path, line)
        layout = _without_header(path, separator, samples[separator], declared, needed)
    _refuse_thousands_points(path, layout, samples[separator], needed)
    return layout


def _sample(path: Path, lines: list[str], separator: str, line: int) -> list[Record]:
    records = []
    # Quotes go wrong under a wrong separator. Under the right one, reading reports them.
    with contextlib.suppress(DataError):
        for record in split_records(path, lines, separator, line):
            if any(record.cells):
                records.append(record)
    return records


def _find_header(
    samples: Samples, declared: Sequence[Input], needed: Sequence[Input]
) -> tuple[str, int] | None:
    """The first record that names the most inputs, under the separator that fits it best."""
    names = {plain(each.name) for each in declared}
    found = {
        (separator, place): (len(named), _share_fitting(records[place:], _width(record)))
        for separator, records in samples.items()
        for place, record in enumerate(records)
        if (named := names.intersection(map(plain, record.cells)))
        and (_is_words(record) or all(plain(each.name) in named for each in needed))
    }
    return max(found, key=found.__getitem__, default=None)


def _with_header(
    path: Path, separator: str, records: list[Record], place: int, needed: Sequence[Input]
) -> Layout:
    header, rows = records[place], records[place + 1 :]
    places = find_columns(f"{path}:{header.line}", header.cells, needed)
    for record in records[:place]:
        if _is_data(record, places, needed):
            raise DataError(f"{path}:{record.line}: data above the header on line {header.line}")
    least, most = _width(header), len(header.cells)
    first_line = header.line + header.text.count("\n")
    return Layout(separator, first_line, header.text, places, least, most, _trimmed(rows, least))


def _without_header(
    path: Path,
    separator: str,
    records: list[Record],
    declared: Sequence[Input],
    needed: Sequence[Input],
) -> Layout:
    width = len(declared)
    start = next((n for n, record in enumerate(records) if not _is_title(record, declared)), 0)
    rows = records[start:]
    where = f"{path}:{rows[0].line}"
    if _is_words(rows[0]) and not all(each.hash for each in declared):
        find_columns(
            where, rows[0].cells, needed
        )  # a header after all, and this says what it lacks
    if not _share_fitting(rows, width):
        raise DataError(
            f"{where}: found {len(rows[0].cells)} columns and no header, but the program declares "
            f"{width} inputs; add a header that names them"
        )
    places = tuple(declared.index(each) for each in needed)
    return Layout(separator, rows[0].line, None, places, width, width, _trimmed(rows, width))


def _refuse_thousands_points(
    path: Path, layout: Layout, records: list[Record], needed: Sequence[Input]
) -> None:
    """Alone, 1.234 is a decimal. Only the cells around it can show that it may not be."""
    seen = any(has_thousands_points(cell) for record in records for cell in record.cells)
    for place, declared in zip(layout.places, needed, strict=True):
        rows = [row for row in records if row.line >= layout.first_line and place < len(row.cells)]
        column = [row.cells[place] for row in rows]
        if declared.kind == "float" and (cell := doubtful_point(column, seen)):
            where = f"{path}:{rows[column.index(cell)].line}: column {place + 1}"
            raise DataError(f"{where} (`{declared.name}`): `{cell}` {ambiguous('.')}")


def _headerless_score(records: list[Record], width: int) -> tuple[float, int]:
    """How well a separator fits; the second figure only picks the likeliest for an error."""
    if share := _share_fitting(records, width):
        return share, 0
    return 0, mode([len(record.cells) for record in records] or [0])


def _width(record: Record) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(place for place, cell in enumerate(record.cells, 1) if cell)


def _share_fitting(records: list[Record], width: int) -> float:
    fitting = [len(record.cells) >= width and not any(record.cells[width:]) for record in records]
    return sum(fitting) / len(fitting) if fitting else 0


def _trimmed(rows: list[Record], width: int) -> bool:
    """One short row is damage. Several, where no row ends in an empty cell, are a habit."""
    short = sum(len(row.cells) < width for row in rows)
    return 1 < short < len(rows) and all(row.cells[-1] for row in rows)


def _is_words(record: Record) -> bool:
    words = filter(None, record.cells)
    return all(re.match(r"[^\W\d]|#", cell) and not is_number(cell) for cell in words)


def _is_title(record: Record, declared: Sequence[Input]) -> bool:
    if len(declared) == 1:
        return False
    could_be_row = declared[0].hash and len(record.cells) >= len(declared)
    return _width(record) == 1 and _is_words(record) and not could_be_row


def _is_data(record: Record, places: Sequence[int], needed: Sequence[Input]) -> bool:
    if len(record.cells) <= max(places):
        return False
    cells = zip((record.cells[place] for place in places), needed, strict=True)
    numbers = [cell for cell, each in cells if each.kind in ("id", "float") and not each.hash]
    return bool(numbers) and all(cell and is_number(cell) for cell in numbers)
