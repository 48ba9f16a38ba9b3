"""Splits lines into cells, keeping the line on which each record starts."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nestc_runtime.errors import DataError

SPACES = "  "  # any run of spaces, as in aligned columns
SEPARATORS = ("\t", "\x01", ";", ",", "|", " ", SPACES)  # the earlier wins a tie
_LONGEST_CELL = 1 << 24  # also bounds what an unclosed quote can swallow


class Record(NamedTuple):
    line: int
    text: str
    cells: list[str]  # trimmed


def unclosed_quote(path: Path, line: int) -> DataError:
    return DataError(f"{path}:{line}: a quote opens a cell here and does not close it")


def split_records(
    path: Path, lines: Iterable[str], separator: str, line: int = 1
) -> Iterator[Record]:
    """Every record, blank ones too. Takes from `lines` only those of the record it yields."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    taken: list[str] = []

    def take() -> Iterator[str]:
        for text in lines:
            taken.append(text.strip(" \n") + "\n" if separator == SPACES else text)
            yield taken[-1]
        if taken:
            raise csv.Error

    try:
        for cells in _reader(take(), separator, strict=False):
            if len(taken) > 1:
                _check_quotes(taken, separator, len(cells))
            yield Record(line, "".join(taken), list(map(str.strip, cells)))
            line += len(taken)
            taken.clear()
    except csv.Error:
        raise unclosed_quote(path, line) from None


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Iterator[list[str]]:
    padded = separator != " "
    return csv.reader(lines, delimiter=separator[0], skipinitialspace=padded, strict=strict)


def _check_quotes(lines: list[str], separator: str, width: int) -> None:
    """Tells a cell of several lines from a stray quote that has swallowed whole rows."""
    next(_reader(lines, separator, strict=True))
    if width > 1 and all(line.count(separator) == width - 1 for line in lines):
        raise csv.Error
