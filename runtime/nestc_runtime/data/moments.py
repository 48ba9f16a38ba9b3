"""Reads a log's times: numbers in any one unit, or dates, which become epoch seconds."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints
from nestc_runtime.data.numbers import is_number, read_float, read_id
from nestc_runtime.data.values import CellError, read_each, refuse, simplified

_MICROSECONDS = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")


class Moments(NamedTuple):
    whole: Ints
    fractions: NDArray[np.float64]  # they only order the events
    are_dates: bool


def read_moments(cells: pa.Array, time_format: str | None) -> Moments:
    """A date with no zone is in UTC. `time_format` is as for `strptime`, and applies to text."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return _dates(cells.cast(pa.timestamp("us"), safe=False))
    cells = refuse_missing(simplified(cells))
    if time_format is None and (cells.type != pa.string() or is_number(cells[0].as_py())):
        return _numbers(cells)
    cells = cells.cast(pa.string())
    for zone in () if time_format else (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _dates(cells.cast(pa.timestamp("us", zone)))
    return _dates(read_each(cells, lambda cell: _date(cell, time_format), pa.int64()))


def _numbers(cells: pa.Array) -> Moments:
    with suppress(pa.ArrowInvalid):
        return Moments(cells.cast(pa.int64()).to_numpy(), np.zeros(len(cells)), False)
    values = read_each(cells, _number, pa.float64()) if cells.type == pa.string() else cells
    values = refuse_missing(simplified(values)).cast(pa.float64(), safe=False)
    refuse(cells, pc.greater_equal(pc.abs(values), 2.0**63), "does not fit in 64 bits")
    whole, fractions = np.divmod(values.to_numpy(), 1)
    return Moments(whole.astype(np.int64), fractions, False)


def _number(cell: str) -> float | None:
    value = read_float(cell)
    if value is not None and value.is_integer():
        read_id(cell)  # refuses what a spreadsheet has rounded, such as 1.65E+12
    return value


def _dates(microseconds: pa.Array) -> Moments:
    refuse_missing(microseconds)
    whole, rest = np.divmod(microseconds.cast(pa.int64()).to_numpy(), _MICROSECONDS)
    return Moments(whole, rest / _MICROSECONDS, True)


def _date(cell: str, time_format: str | None) -> int:
    try:
        if time_format:
            date = datetime.strptime(cell, time_format)
        else:
            date = datetime.fromisoformat(_YEAR_FIRST.sub(r"\1-\2-\3", cell).removesuffix(" UTC"))
    except (ValueError, re.error):
        raise ValueError(
            f"does not fit the time format `{time_format}`"
            if time_format
            else "is not a date such as 2024-01-31 09:30:00; for another form, give its "
            "--time-format, such as '%d/%m/%Y %H:%M'"
        ) from None
    return (date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def refuse_missing(values: pa.Array) -> pa.Array:
    if values.null_count:
        row = pc.index(values.is_null(), True).as_py()
        raise CellError(
            row, "the value is missing, but each event needs a user, an item and a time"
        )
    return values
