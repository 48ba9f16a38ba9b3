"""Works out a text file's separator, header and columns from its first lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import mode

from nestc_runtime.data.blocks import SAMPLE_LINES, Block
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.numbers import is_number
from nestc_runtime.data.records import (
    SEPARATORS,
    Dialect,
    Record,
    TooManyColumnsError,
    split_records,
    unclosed_quote,
)
from nestc_runtime.data.request import ColumnNames, Request, column_name, column_number, loose
from nestc_runtime.errors import DataError, warn
from nestc_runtime.spec import Input

Samples = dict[Dialect, list[Record]]  # the records that are not blank, under each separator


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    first_line: int  # of the data
    header: Record | None  # files joined with `cat` repeat it
    places: tuple[int, ...]  # of the needed inputs
    least: int  # a row has at least this many cells,
    most: int  # and any after this many are empty
    text_places: frozenset[int] = frozenset()  # with no header: the columns that hold words

    def suits(self, block: Block) -> bool:
        """Whether another file starts as this one did, which spares it `find_layout`."""
        line = next(block.lines())
        if self.header:
            return self.header.line == block.first_line and line == self.header.text
        cells = [cell.strip() for cell in line.split(self.dialect.separator)]
        words = {place for place, cell in enumerate(cells) if _is_text(cell)}
        is_row = len(cells) == self.least > max(len(words), 1) and words <= self.text_places
        return is_row and self.first_line == block.first_line


def find_layout(path: DataPath, block: Block, request: Request) -> Layout:
    """The layout of a file that starts with this block, which is not blank."""
    samples, too_wide = {}, None
    for separator in SEPARATORS:
        dialect = Dialect(separator, request.quotes)
        try:
            samples[dialect] = sample_records(path, block, dialect)
        except TooManyColumnsError as error:  # perhaps only a long list, under a wrong separator
            too_wide = error
    try:
        return _best_layout(path, block, samples, request)
    except DataError as error:
        raise too_wide or error from None


def sample_records(path: DataPath, block: Block, dialect: Dialect) -> list[Record]:
    """Those of the first lines that are not blank."""
    line = _first_written_line(block)
    lines = islice(block.from_line(line).lines(), SAMPLE_LINES)
    records: list[Record] = []
    try:
        records += (each for each in split_records(path, lines, dialect, line) if any(each.cells))
    except DataError as error:
        # Quotes go wrong under a wrong separator. Under the right one, reading reports them.
        if isinstance(error, TooManyColumnsError) and not records:
            raise
    return records


def drops_empty_cells(rows: list[Record], width: int) -> bool:
    """One short row is damage. Several, where no row ends in an empty cell, are a habit."""
    short = sum(len(row.cells) < width for row in rows)
    return 1 < short < len(rows) and all(row.cells[-1] for row in rows)


def _first_written_line(block: Block) -> int:
    return block.first_line + block.text.count(b"\n", 0, -len(block.text.lstrip()))


def _best_layout(path: DataPath, block: Block, samples: Samples, request: Request) -> Layout:
    has_header = request.header
    if has_header is not False and (found := _find_header(samples, request)):
        dialect, place = found
        return _with_header(path, dialect, samples[dialect], place, request)
    dialect = max(samples, key=lambda each: _score(each, samples[each], request))
    if not (records := samples[dialect]):
        raise unclosed_quote(path, _first_written_line(block))
    start = next((n for n, record in enumerate(records) if not _is_title(record, request)), 0)
    if has_header is None:
        has_header = _starts_with_header(path, records[start:], request)
    if has_header:
        return _with_header(path, dialect, records, start, request)
    first_line = _line_after(records[start - 1]) if start else block.first_line
    return _without_header(path, dialect, records[start:], first_line, request)


def _find_header(samples: Samples, request: Request) -> tuple[Dialect, int] | None:
    """The first record that names the most inputs, under the separator that fits it best."""
    names = {loose(column_name(each)) for each in request.declared}
    needed = {loose(column_name(each)) for each in request.needed}
    found = {
        (dialect, place): (len(named), _share_fitting(records[place:], _width(record)))
        for dialect, records in samples.items()
        for place, record in enumerate(records)
        if (named := names.intersection(map(loose, filter(None, record.cells))))
        and (_is_words(record) or needed <= named)
    }
    return max(found, key=found.__getitem__, default=None)


def _starts_with_header(path: DataPath, records: list[Record], request: Request) -> bool:
    """Whether the first record is a header, though it names no input."""
    first, *rows = records
    above_numbers = any(
        _is_text(cell) and _are_numbers([row.cells[place] for row in rows if row.cells[place:]])
        for place, cell in enumerate(first.cells)
    )
    if _is_numbered(request):
        return above_numbers
    if _is_words(first) and not all(map(_takes_text, request.declared)):
        return True
    if _is_words(first) and above_numbers:
        warn(
            f"{path}:{first.line}: this line looks like a header, but it names no input, so it is "
            "read as a row; give the inputs their `column`, or confirm it with --header no"
        )
    return False


def _with_header(
    path: DataPath, dialect: Dialect, records: list[Record], place: int, request: Request
) -> Layout:
    header = records[place]
    places = ColumnNames(f"{path}:{header.line}", header.cells, request).places()
    for record in records[:place]:
        if _is_data(record, places, request.needed):
            raise DataError(f"{path}:{record.line}: data above the header on line {header.line}")
    least = max([_width(header), *(place + 1 for place in places)])
    return Layout(dialect, _line_after(header), header, places, least, len(header.cells))


def _without_header(
    path: DataPath, dialect: Dialect, rows: list[Record], first_line: int, request: Request
) -> Layout:
    where, width = f"{path}:{rows[0].line}", _headerless_width(rows, request)
    if _is_numbered(request):
        places = ColumnNames(where, [""] * width, request).places()
    elif any(map(column_number, request.declared)):
        unnumbered = next(each.name for each in request.needed if not column_number(each))
        raise DataError(f"{where}: no header names `{unnumbered}`; add one, or {request.numbering}")
    elif not _share_fitting(rows, width):
        raise DataError(
            f"{where}: found {len(rows[0].cells)} columns and no header, but there are {width} "
            f"inputs; add a header that names them, or {request.numbering}"
        )
    else:
        places = tuple(map(_declared_columns(request).index, map(column_name, request.needed)))
    words = {place for row in rows for place, cell in enumerate(row.cells) if _is_text(cell)}
    return Layout(dialect, first_line, None, places, width, width, frozenset(words))


def _score(dialect: Dialect, records: list[Record], request: Request) -> tuple[float, ...]:
    """How well a separator fits where no header names an input.

    If none fits, the last figure picks the likeliest for an error.
    """
    width = _headerless_width(records, request)
    if _is_numbered(request):
        inputs = {(column_number(each) or 0) - 1: each for each in request.needed}
    else:
        places = {name: place for place, name in enumerate(_declared_columns(request))}
        inputs = {places[column_name(each)]: each for each in request.declared}
    share = _share_fitting(records, width) if width > max(inputs, default=0) else 0
    if not share:
        return 0, 0, 0, 0, mode([len(record.cells) for record in records] or [0])
    numeric = [place for place, each in inputs.items() if _takes_one_number(each)]
    cells = [cell for row in records for place in numeric for cell in row.cells[place : place + 1]]
    numbers = sum(map(is_number, filter(None, cells))) / max(len(cells), 1)
    splits_lists = any(each.separator == dialect.separator for each in request.declared)
    return 1 + (width > 1), share, numbers, not splits_lists, 0


def _headerless_width(records: list[Record], request: Request) -> int:
    if _is_numbered(request):
        return mode([len(record.cells) for record in reversed(records)] or [0])
    return len(_declared_columns(request))


def _declared_columns(request: Request) -> list[str]:
    return list(dict.fromkeys(map(column_name, request.declared)))


def _is_numbered(request: Request) -> bool:
    return bool(request.needed) and all(map(column_number, request.needed))


def _takes_text(declared: Input) -> bool:
    return bool(declared.hash or declared.positive)


def _takes_one_number(declared: Input) -> bool:
    return declared.kind in ("id", "float") and not _takes_text(declared)


def _line_after(record: Record) -> int:
    return record.line + record.text.count("\n")


def _width(record: Record) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(place for place, cell in enumerate(record.cells, 1) if cell)


def _share_fitting(records: list[Record], width: int) -> float:
    fitting = [len(record.cells) >= width and not any(record.cells[width:]) for record in records]
    return sum(fitting) / len(fitting) if fitting else 0


def _is_text(cell: str) -> bool:
    """Numbers, dates and lists of numbers are not."""
    return bool(re.match(r"\W*+[^\W\d]", cell)) and not is_number(cell)


def _are_numbers(cells: list[str]) -> bool:
    written = [cell for cell in cells if cell]
    return bool(written) and all(is_number(c) or not re.search(r"[^\W\dTZ]", c) for c in written)


def _is_words(record: Record) -> bool:
    words = filter(None, record.cells)
    return all(re.match(r"[^\W\d]|#", cell) and not is_number(cell) for cell in words)


def _is_title(record: Record, request: Request) -> bool:
    width = len(_declared_columns(request))
    if width <= 1 or request.header is False:
        return False
    could_be_row = _takes_text(request.declared[0]) and len(record.cells) >= width
    return _width(record) == 1 and _is_words(record) and not could_be_row


def _is_data(record: Record, places: Sequence[int], needed: Sequence[Input]) -> bool:
    if len(record.cells) <= max(places, default=0):
        return False
    cells = zip((record.cells[place] for place in places), needed, strict=True)
    numbers = [cell for cell, each in cells if _takes_one_number(each)]
    return bool(numbers) and all(cell and is_number(cell) for cell in numbers)
