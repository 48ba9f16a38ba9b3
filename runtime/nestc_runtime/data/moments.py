"""Reads a log's times: numbers in any one unit, or dates, which become epoch seconds."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints
from nestc_runtime.data.numbers import has_lost_digits, is_number, read_exactly
from nestc_runtime.data.values import CellError, as_text, read_each, refuse, simplified
from nestc_runtime.errors import DataError, warn

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")
_BELOW_MICROSECONDS = re.compile(r"(?<=:\d\d[.,]\d{6})\d+")
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNITS = "seconds", "milliseconds", "microseconds", "nanoseconds"
_EPOCH_SECONDS = 10**8, 5 * 10**9  # from 1973 to 2128
_SPLIT = pa.struct({"whole": pa.int64(), "fraction": pa.float64()})
_MISSING = "the value is missing, but each event needs a user, an item and a time"


class Moments(NamedTuple):
    whole: Ints
    fractions: NDArray[np.float64]  # they only order the events
    are_dates: bool


def check_time_format(time_format: str | None) -> None:
    """`strptime` takes these, and gives times that are out of order."""
    codes = set(re.findall("%(.)", time_format or ""))
    if {"H", "p"} <= codes:
        cause = "`%H` ignores `%p`, so afternoons would read as mornings; write `%I`"
    elif "I" in codes and "p" not in codes:
        cause = "`%I` needs `%p` to tell mornings from afternoons; for 24 hours, write `%H`"
    elif {"d", "M"} <= codes and not codes & {"m", "b", "B"} and not codes & {"H", "I"}:
        cause = "`%M` is the minute; for the month, write `%m`"
    else:
        return
    raise DataError(f"--time-format `{time_format}`: {cause}")


def read_moments(cells: pa.Array, time_format: str | None) -> Moments:
    """A date with no zone is in UTC. `time_format` is as for `strptime`, and applies to text."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(cells.type):
        return _dates(cells)
    cells = refuse_missing(simplified(cells))
    if pa.types.is_floating(cells.type) and cells.type != pa.float64():
        exact = 2.0 ** (np.finfo(f"f{cells.type.byte_width}").nmant + 1)
        rounded = pc.greater(pc.abs(cells.cast(pa.float64())), exact)
        cause = f"has lost its last digits as a {cells.type.bit_width}-bit float; store integers"
        refuse(cells, rounded, cause)
    if time_format is None and (cells.type != pa.string() or is_number(cells[0].as_py())):
        return _numbers(cells)
    cells = as_text(cells)
    for zone in () if time_format else (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _dates(cells.cast(pa.timestamp("us", zone)))
    return _from_pairs(read_each(cells, lambda cell: _date(cell, time_format), _SPLIT), True)


def warn_of_mixed_units(where: str, times: Ints) -> None:
    """Epoch times in two units leave a wide gap between them, which no counter does."""
    bounds = [[min(bound * 1000**n, 2**63 - 1) for bound in _EPOCH_SECONDS] for n in range(4)]
    inside = [(low <= times) & (times <= high) for low, high in bounds]
    units = [unit for unit, rows in enumerate(inside) if rows.any()]
    if len(units) < 2 or ((bounds[units[0]][1] < times) & (times < bounds[units[1]][0])).any():
        return
    first, second = (f"{_UNITS[unit]}, such as {times[inside[unit]][0]}" for unit in units[:2])
    cause = f"the times seem to mix {first}, with {second}, which puts events out of order"
    warn(f"{where}: {cause}")


def _numbers(cells: pa.Array) -> Moments:
    with suppress(pa.ArrowInvalid):
        return Moments(cells.cast(pa.int64()).to_numpy(), np.zeros(len(cells)), False)
    if cells.type == pa.string():
        return _from_pairs(read_each(cells, _number, _SPLIT), False)
    values = cells.cast(pa.float64(), safe=False)
    refuse(cells, pc.greater_equal(pc.abs(values), 2.0**63), "does not fit in 64 bits")
    whole, fractions = np.divmod(values.to_numpy(), 1)
    return Moments(whole.astype(np.int64), fractions, False)


def _number(cell: str) -> tuple[int, float] | None:
    if (number := read_exactly(cell)) is None:
        return None
    if abs(number) >= 2**63:
        raise ValueError("does not fit in 64 bits")
    if has_lost_digits(str(number)):
        raise ValueError("has lost its last digits; write the time in full")
    return math.floor(number), float(number - math.floor(number))


def _from_pairs(pairs: pa.Array, are_dates: bool) -> Moments:
    whole, fractions = refuse_missing(pairs).flatten()
    return Moments(whole.to_numpy(), fractions.to_numpy(), are_dates)


def _dates(timestamps: pa.Array) -> Moments:
    per_second = _PER_SECOND[timestamps.type.unit]
    whole, rest = np.divmod(refuse_missing(timestamps).cast(pa.int64()).to_numpy(), per_second)
    return Moments(whole, rest / per_second, True)


def _date(cell: str, time_format: str | None) -> tuple[int, float]:
    finer = _BELOW_MICROSECONDS.search(cell)  # digits that datetime cannot hold
    cell = _BELOW_MICROSECONDS.sub("", cell)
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
    whole, rest = divmod(date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH, timedelta(seconds=1))
    return whole, float(f"0.{rest.microseconds:06}{finer[0] if finer else ''}")


def refuse_missing(values: pa.Array) -> pa.Array:
    if values.null_count:
        raise CellError(pc.index(values.is_null(), True).as_py(), _MISSING)
    return values
