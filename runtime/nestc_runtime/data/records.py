"""Splits lines into cells, keeping the line on which each record starts."""

import csv
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nestc_runtime.data import limits
from nestc_runtime.data.files import DataPath
from nestc_runtime.errors import DataError

SPACES = "  "  # any run of spaces, as in aligned columns
COLONS = "::"  # as in MovieLens
SEPARATORS = ("\t", "\x01", COLONS, ";", ",", "|", " ", SPACES)  # the earlier wins a tie
_NOT_IN_PROSE = SEPARATORS[:3]
_QUOTED = r'"((?:[^"]|"")*+)'  # each without its closing quote
_QUOTED_BY_SPARK = r'"((?:[^"\\]|\\.)*+)'


class Dialect(NamedTuple):
    separator: str
    quotes: bool

    @property
    def delimiter(self) -> str:
        """The separator as one character. NUL stands in for `::`, since no text holds it."""
        return "\0" if self.separator == COLONS else self.separator[0]


class Record(NamedTuple):
    line: int
    text: str
    cells: list[str]  # trimmed


class TooManyColumnsError(DataError):
    """A line is past the limit on columns."""


def unclosed_quote(path: DataPath, line: int, limit: str = "") -> DataError:
    return DataError(
        f"{path}:{line}: a quote opens a cell here and does not close it{limit}; "
        "if quotes are text in this file, give --quote none"
    )


def split_records(
    path: DataPath, lines: Iterable[str], dialect: Dialect, line: int = 1
) -> Iterator[Record]:
    """Every record, blank ones too. Takes from `lines` only those of the record it yields."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
    taken: list[str] = []

    def take() -> Iterator[str]:
        run_on = 0
        for text in lines:
            run_on = run_on + len(text) if taken else 0
            if run_on > limits.RUN_ON_CHARACTERS or len(taken) > limits.RUN_ON_LINES:
                limit = f"{limits.RUN_ON_LINES:,} lines or {limits.RUN_ON_CHARACTERS:,} characters"
                raise unclosed_quote(path, line, f" within the limit of {limit}")
            if len(text) > limits.COLUMNS:
                _check_columns(f"{path}:{line}", text, dialect, in_quotes=bool(taken))
            taken.append(_standard(text, dialect, in_quotes=bool(taken)))
            yield taken[-1]
        if taken:
            raise csv.Error

    try:
        for cells in _reader(take(), dialect, strict=False):
            if len(taken) > 1:
                _check_quotes(taken, dialect, len(cells))
            text = "".join(taken)
            if dialect.separator == COLONS:
                text, *cells = (each.replace("\0", COLONS) for each in (text, *cells))
            yield Record(line, text, list(map(str.strip, cells)))
            line += len(taken)
            taken.clear()
    except csv.Error:
        raise unclosed_quote(path, line) from None


def _reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.separator != " ",
        quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
        strict=strict,
    )


def _standard(text: str, dialect: Dialect, in_quotes: bool) -> str:
    """The line as the csv module takes it."""
    if dialect.separator == SPACES:
        text = text.strip(" \n") + "\n"
    elif dialect.separator == COLONS:
        text = text.replace(COLONS, dialect.delimiter)
    if dialect.quotes and '\\"' in text:
        return _with_doubled_quotes('"' * in_quotes + text, dialect.delimiter)[in_quotes:]
    return text


def _with_doubled_quotes(text: str, delimiter: str) -> str:
    r"""Spark writes a quote as `\"`, but `"C:\"` is standard. The reading that fits the line wins.

    The csv module's `escapechar` would take the backslash out of `\N` and `C:\new` too.
    """
    for is_last_line in (True, False):
        if _grammar(_QUOTED, delimiter, is_last_line).fullmatch(text):
            break
        if _grammar(_QUOTED_BY_SPARK, delimiter, is_last_line).fullmatch(text):
            return re.sub(r'\\(["\\])', lambda found: found[1].replace('"', '""'), text)
    return text


@functools.cache
def _grammar(quoted: str, delimiter: str, is_last_line: bool) -> re.Pattern[str]:
    between, padding = re.escape(delimiter), "" if delimiter == " " else " *+"
    cell = rf'(?:{padding}{quoted}"{padding}|[^"{between}\n]*+)'
    last = rf"{cell}\n" if is_last_line else padding + quoted
    return re.compile(rf"(?:{cell}{between})*+{last}", re.DOTALL)


def _check_columns(where: str, text: str, dialect: Dialect, in_quotes: bool) -> None:
    separator = " " if dialect.separator == SPACES else dialect.separator
    if dialect.quotes and text.count(separator) >= limits.COLUMNS:
        text = re.sub(r'"[^"]*+"?', "", '"' * in_quotes + text, count=2 * limits.COLUMNS)
    if text.count(separator) >= limits.COLUMNS:
        raise TooManyColumnsError(f"{where}: more columns than the limit of {limits.COLUMNS:,}")


def _check_quotes(lines: list[str], dialect: Dialect, width: int) -> None:
    """Tells a cell of several lines from a stray quote that has swallowed whole rows."""
    next(_reader(lines, dialect, strict=True))
    fitting = [line.count(dialect.delimiter) == width - 1 for line in lines]
    if width == 1 or not (fitting[0] and fitting[-1]):
        return
    if all(fitting) or dialect.separator in _NOT_IN_PROSE:
        raise csv.Error
    # Prose has commas too, so the first and last lines must also have numbers in the same places.
    first, last = (
        [cell.strip()[:1].isdigit() and '"' not in cell for cell in line.split(dialect.delimiter)]
        for line in (lines[0], lines[-1])
    )
    only_rows = all(fits or line.isspace() for fits, line in zip(fitting, lines, strict=True))
    if first == last and (any(first) or only_rows):
        raise csv.Error
