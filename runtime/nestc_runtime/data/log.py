"""Reads an interaction log: a row for each time that a user met an item."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nestc_runtime.data.chunk import Chunk
from nestc_runtime.data.files import find_files
from nestc_runtime.data.moments import read_moments, refuse_missing
from nestc_runtime.data.names import plain
from nestc_runtime.data.reader import open_file
from nestc_runtime.data.values import read_values, refuse, simplified
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_USER, _ITEM, _TIME, _ONLY = range(4)
_ANY_TEXT = 1  # as a `hash`, it makes the reader give each cell's 64-bit key
_NO_VALUE = pa.array(["NULL", "null", "\\N", "NaN", "NA", "<NA>", "N/A", "n/a", "#N/A"])


@dataclass(frozen=True)
class LogColumns:
    user: str
    item: str
    time: str
    time_format: str | None = None
    only: str | None = None  # rows where this is 0, false or empty are left out


def read_log(source: str, columns: LogColumns) -> pa.Table:
    """`user` and `item` as written, their `user_key` and `item_key`, `time` and its `fraction`.

    Spellings of one number, such as `5` and `5.0`, have one key.
    """
    inputs = [Input(name, "id", hash=_ANY_TEXT) for name in (columns.user, columns.item)]
    inputs.append(Input(columns.time, "id"))
    inputs += [Input(columns.only, "float", missing=0)] if columns.only else []
    if len({plain(each.name) for each in inputs}) < len(inputs):
        raise DataError("--user, --item, --time and --only must name different columns")
    read_times = partial(read_moments, time_format=columns.time_format)
    tables, kinds = [], set()
    for chunk in _chunks(source, inputs):
        moments = chunk.convert(_TIME, columns.time, read_times)
        kinds.add(moments.are_dates)
        if len(kinds) > 1:
            where = chunk.cells.locate(int(chunk.rows[0]), _TIME)
            raise DataError(f"{where} (`{columns.time}`): the log mixes dates and numbers")
        table = {"time": moments.whole, "fraction": moments.fractions}
        for name, column in (("user", _USER), ("item", _ITEM)):
            table[name], table[f"{name}_key"] = chunk.convert(column, inputs[column].name, _names)
        tables.append(pa.table(table))
    if not tables:
        kept = f" where `{columns.only}` is set" if columns.only else ""
        raise DataError(f"{source}: there are no rows{kept}")
    return pa.concat_tables(tables)


def _chunks(source: str, inputs: list[Input]) -> Iterator[Chunk]:
    files = [open_file(path, inputs, inputs) for path in find_files(source)]
    for chunk in (chunk for file in files if file for chunk in file.chunks()):
        if len(inputs) > _ONLY:
            flags = chunk.convert(
                _ONLY, inputs[_ONLY].name, partial(read_values, declared=inputs[_ONLY])
            )
            chunk = chunk[np.asarray(flags) != 0]
        if len(chunk):
            yield chunk


def _names(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    text = refuse_missing(simplified(cells)).cast(pa.string())
    refuse(text, pc.is_in(text, _NO_VALUE), "marks a missing value, and names no user or item")
    return text.cast(pa.large_string()), read_values(cells, Input("", "id", hash=_ANY_TEXT))
