"""Turns an Arrow column, text or typed, into an input's values: one a sample, or a list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nestc_runtime.data.values import CellError, read_values, refuse, simplified
from nestc_runtime.spec import Input

Counts = NDArray[np.int64]
_BRACKETED = r"(?s)^(?:\[(.*)\]|\((.*)\)|\{(.*)\})$"
_GAP = r"[,|]\s*[,|]"


def read_column(cells: pa.Array, declared: Input) -> pa.Array:
    """An array of int64 or float32, or of large lists of them, with no nulls."""
    if declared.kind in ("id", "float"):
        return read_values(cells, declared)
    tokens, lengths, empty = _tokens(cells)
    if declared.missing is not None and empty.any():
        count = declared.size if declared.kind == "floats" else 1
        tokens, lengths = _with_nulls(tokens, lengths, empty, count)
    if declared.kind == "floats":
        _check_lengths(lengths, declared.size)
    try:
        values = read_values(tokens, declared)
    except CellError as error:
        row = np.searchsorted(lengths.cumsum(), error.row, side="right")
        raise CellError(int(row), str(error)) from None
    values, lengths = _last(values, lengths, declared.size)
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)


def _tokens(cells: pa.Array) -> tuple[pa.Array, Counts, NDArray[np.bool_]]:
    """All the lists' items, each list's length, and which cells hold no list at all."""
    is_list = hasattr(cells, "value_lengths")
    cells = cells if is_list else simplified(cells)
    empty = cells.is_null().to_numpy(zero_copy_only=False)
    if is_list:
        return cells.flatten(), _lengths(cells), empty
    if not pa.types.is_string(cells.type):
        return cells.drop_null(), (~empty).astype(np.int64), empty
    lists = pc.ascii_split_whitespace(simplified(_spaced(cells)))
    return pc.ascii_trim(lists.flatten(), "'\""), _lengths(lists), empty


def _spaced(cells: pa.StringArray) -> pa.StringArray:
    refuse(cells, pc.match_substring_regex(cells, _GAP), "has a gap between two separators")
    inside = pc.utf8_slice_codeunits(cells, 1, -1)
    cells = pc.if_else(pc.match_substring_regex(cells, _BRACKETED), inside, cells)
    return pc.replace_substring(pc.replace_substring(cells, ",", " "), "|", " ")


def _lengths(lists: pa.Array) -> Counts:
    return np.array(pc.fill_null(lists.value_lengths(), 0), np.int64)


def _with_nulls(
    tokens: pa.Array, lengths: Counts, empty: NDArray[np.bool_], count: int
) -> tuple[pa.Array, Counts]:
    """Gives each empty cell `count` null items."""
    lengths = np.where(empty, count, lengths)
    added = np.repeat(empty, lengths)
    return tokens.take(pa.array(np.cumsum(~added) - 1, mask=added)), lengths


def _check_lengths(lengths: Counts, size: int) -> None:
    if len(wrong := np.flatnonzero(lengths != size)):
        raise CellError(int(wrong[0]), f"expected {size} numbers, found {lengths[wrong[0]]}")


def _last(values: pa.Array, lengths: Counts, most: int) -> tuple[pa.Array, Counts]:
    if lengths.max(initial=0) <= most:
        return values, lengths
    to_end = np.repeat(lengths.cumsum(), lengths) - np.arange(len(values))
    return values.filter(to_end <= most), np.minimum(lengths, most)
