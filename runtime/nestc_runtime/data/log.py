"""Reads an interaction log: a row for each time that a user met an item."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nestc_runtime.data.chunk import Chunk
from nestc_runtime.data.converter import Converter
from nestc_runtime.data.files import find_files
from nestc_runtime.data.moments import (
    Moments,
    check_time_format,
    read_moments,
    refuse_missing,
    warn_of_mixed_units,
)
from nestc_runtime.data.opening import open_files
from nestc_runtime.data.paths import Sources, describe
from nestc_runtime.data.request import Request, plain
from nestc_runtime.data.values import as_text, read_values, refuse, simplified
from nestc_runtime.errors import DataError, warn
from nestc_runtime.spec import Input

_USER, _ITEM, _TIME = range(3)
_ANY_TEXT = 1  # as a `hash`, it makes the reader give each cell's 64-bit key
_NUMBERING = "give each column's number, as in --user 1 --item 2 --time 4"
_NO_VALUE = (  # not in any case, since Nan and Na are names
    r"^(NULL|[Nn]ull|\(null\)|\\N|NaN|nan|NAN|NaT|NONE|[Nn]one|NA|<NA>|#?N/A|n/a|undefined)$"
)


@dataclass(frozen=True)
class LogColumns:
    """Each is a column's name, or its number from 1."""

    user: str
    item: str
    time: str | None  # None keeps the log's order
    time_format: str | None = None
    only: str | None = None  # rows where this is 0, false or empty are left out


def read_log(
    source: Sources, columns: LogColumns, header: bool | None = None, quotes: bool = True
) -> pa.Table:
    """`user` and `item` as written, their `user_key` and `item_key`, `time` and its `fraction`.

    Spellings of one number, such as `5` and `5.0`, have one key.
    """
    check_time_format(columns.time_format)
    inputs = _inputs(columns)
    request = Request(inputs, inputs, header, quotes, numbering=_NUMBERING)
    converter, tables, kinds, count = Converter(inputs), [], set(), 0
    for chunk in _chunks(source, request, columns):
        moments = _moments(chunk, inputs, columns, count)
        kinds.add(moments.are_dates)
        if len(kinds) > 1:
            where = chunk.cells.locate(int(chunk.rows[0]), _TIME)
            raise DataError(f"{where} (`{inputs[_TIME].name}`): the log mixes dates and numbers")
        table = {"time": moments.whole, "fraction": moments.fractions}
        for name, column in (("user", _USER), ("item", _ITEM)):
            table[name], table[f"{name}_key"] = chunk.convert(column, inputs[column].name, _names)
            converter.check(chunk, column, chunk.cells.column(chunk.rows, column))
        tables.append(pa.table(table))
        count += len(chunk)
    if not tables:
        kept = f" where `{columns.only}` is set" if columns.only else ""
        raise DataError(f"{describe(source)}: there are no rows{kept}")
    log = pa.concat_tables(tables)
    if columns.time and kinds == {False}:
        warn_of_mixed_units(f"{describe(source)} (`{inputs[_TIME].name}`)", log["time"].to_numpy())
    return log


def keys_of(cells: pa.Array) -> pa.Array:
    return read_values(cells, Input("", "id", hash=_ANY_TEXT))


def _inputs(columns: LogColumns) -> list[Input]:
    """The user and the item, and then the time and `only` where there are any."""
    given = {"user": columns.user, "item": columns.item, "time": columns.time, "only": columns.only}
    written = {role: text for role, text in given.items() if text is not None}
    if len(set(map(plain, written.values()))) < len(written):
        raise DataError("--user, --item, --time and --only must name different columns")
    counts_from_0 = "0" in written.values()  # so these are the names that pandas gives columns
    inputs = []
    for role, text in written.items():
        is_number = text.isascii() and text.isdigit() and not counts_from_0
        name, column = (role, int(text)) if is_number else (text, text)
        if role == "only":
            inputs.append(Input(name, "float", missing=0, column=column))
        else:
            hashed = None if role == "time" else _ANY_TEXT
            inputs.append(Input(name, "id", hash=hashed, column=column))
    return inputs


def _chunks(source: Sources, request: Request, columns: LogColumns) -> Iterator[Chunk]:
    files = open_files(find_files(source), request)
    if any(each.file.names is None for each in files):
        _check_names_without_header(source, request, columns)
    last, only = len(request.needed) - 1, request.needed[-1]
    for chunk in (chunk for file in files for chunk in file.chunks()):
        if columns.only is not None:
            flags = chunk.convert(last, only.name, partial(read_values, declared=only))
            chunk = chunk[np.asarray(flags) != 0]
        if len(chunk):
            yield chunk


def _check_names_without_header(source: Sources, request: Request, columns: LogColumns) -> None:
    """Names say nothing of where their columns are. Only user, item, time is a safe guess."""
    names = [each.column for each in request.needed if isinstance(each.column, str)]
    where = f"{describe(source)}: there is no header"
    if names and columns.only is not None:
        raise DataError(f"{where} to find `{columns.only}` in; {_NUMBERING}")
    if not set(map(plain, names)) <= {"user", "item", "time"}:
        order = ", ".join(f"`{name}`" for name in names)
        warn(f"{where}, so the columns are taken to be {order}, in that order; {_NUMBERING}")


def _moments(chunk: Chunk, inputs: list[Input], columns: LogColumns, rows_before: int) -> Moments:
    if columns.time is None:
        return Moments(rows_before + np.arange(len(chunk)), np.zeros(len(chunk)), False)
    read = partial(read_moments, time_format=columns.time_format)
    return chunk.convert(_TIME, inputs[_TIME].name, read)


def _names(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    keys, text = keys_of(cells), as_text(refuse_missing(simplified(cells)))
    refuse(
        text,
        pc.match_substring_regex(text, _NO_VALUE),
        "marks a missing value, and names no user or item",
    )
    return text.cast(pa.large_string()), keys
