"""Reads one trimmed cell as a number, in the spellings that pyarrow's casts refuse.

Each `read_` function gives None for a cell that holds no value, and raises ValueError with the
rest of a sentence that starts with the cell.
"""

import re
from collections.abc import Sequence
from decimal import Decimal

_ABSENT = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"}
_TRUTH = {"true": 1, "false": 0}
_DECIMAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
GROUPED = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # its one mark may be for decimals or thousands
THOUSANDS_POINTS = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}(?:(?:\.[0-9]{3})+|[.0-9]*,[0-9]+)"
_GROUPED, _THOUSANDS_POINTS = re.compile(GROUPED), re.compile(THOUSANDS_POINTS)
_THOUSANDS = re.compile(  # 1,250.75, 1.250.000, 1 250,75, 1'250.75, and India's 1,25,000
    r"[+-]?[1-9][0-9]{0,2}(?P<mark>[,. '\u2019\u00a0\u202f\u2009])"
    r"(?:(?:[0-9]{3}(?P=mark))*|(?:(?<=,)[0-9]{2},)+)[0-9]{3}(?:(?!(?P=mark))[.,][0-9]+)?"
)
_ROUNDED_FROM = 10**11  # spreadsheets show longer numbers as 1.23457E+11, and save what they show


def is_number(cell: str) -> bool:
    word = cell.lower()
    return word in _ABSENT or word in _TRUTH or bool(_DECIMAL.fullmatch(word))


def has_thousands_points(cell: str) -> bool:
    """Whether this is like 1.234.567 or 1.234,5, whose points cannot mark decimals."""
    return bool(_THOUSANDS_POINTS.fullmatch(cell))


def doubtful_point(column: Sequence[str], seen_elsewhere: bool) -> str | None:
    """A cell like 1.234, if the point in this column may well mark thousands."""
    pointed = [cell for cell in column if "." in cell and not has_thousands_points(cell)]
    if not pointed or not all(map(_GROUPED.fullmatch, pointed)):
        return None
    # Nothing that writes decimals gives both 7 and 1.250.
    mixed = any(map(str.isdigit, column)) and any(cell.endswith("0") for cell in pointed)
    return pointed[0] if seen_elsewhere or mixed else None


def ambiguous(mark: str) -> str:
    return f"is ambiguous: `{mark}` may mark decimals or thousands; save numbers as 1234 or 1234.5"


def has_lost_digits(cell: str) -> bool:
    """Whether a number such as 9.78031E+12 is too long an id for the digits that are given."""
    number = Decimal(cell.replace(",", "."))
    return abs(number) >= _ROUNDED_FROM and int(number.as_tuple().exponent) > 0


def read_float(cell: str) -> float | None:
    number = read_exactly(cell)
    return None if number is None else float(number)


def read_exactly(cell: str) -> Decimal | None:
    """As `read_float`, with all the digits."""
    if not _GROUPED.fullmatch(cell) and (found := _THOUSANDS.fullmatch(cell)):
        cell = cell.replace(found["mark"], "")
        return Decimal(cell.replace(",", "."))
    return _read_decimal(cell, doubtful_marks=",")


def read_id(cell: str) -> int | None:
    """An integer, wrapped into int64 from 2^63 on."""
    number = _read_decimal(cell, doubtful_marks=",.")
    if number is None:
        return None
    if number != number.to_integral_value():
        raise ValueError("is not a whole number")
    if not -(2**63) <= number < 2**64:
        raise ValueError("does not fit in 64 bits")
    if has_lost_digits(str(number)):
        raise ValueError("has lost its last digits; write the id in full")
    return (int(number) + 2**63) % 2**64 - 2**63


def _read_decimal(cell: str, doubtful_marks: str) -> Decimal | None:
    word = cell.lower()
    if word in _ABSENT:
        return None
    if word in _TRUTH:
        return Decimal(_TRUTH[word])
    if not _DECIMAL.fullmatch(word):
        raise ValueError("is not a number")
    if _GROUPED.fullmatch(word) and word[-4] in doubtful_marks:
        raise ValueError(ambiguous(word[-4]))
    return Decimal(word.replace(",", "."))
