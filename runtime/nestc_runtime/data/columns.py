"""Turns an Arrow column, text or typed, into an input's values: one a sample, or a list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nestc_runtime.data.lists import split_lists
from nestc_runtime.data.values import CellError, read_values, simplified
from nestc_runtime.spec import Input

Counts = NDArray[np.int64]


def read_column(cells: pa.Array, declared: Input) -> pa.Array:
    """An array of int64 or float32, or of large lists of them, with no nulls."""
    if declared.kind in ("id", "float"):
        return read_values(cells, declared)
    tokens, lengths, empty = _tokens(cells, declared)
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
    if declared.padding is not None:
        values, lengths = _without(values, lengths, declared.padding)
    values, lengths = _last(
        values, lengths, declared.kept(lengths) if declared.is_list else lengths
    )
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)


def is_list(cells: pa.Array) -> bool:
    return hasattr(cells, "value_lengths") and not pa.types.is_map(cells.type)


def list_lengths(lists: pa.Array) -> Counts:
    return np.array(pc.fill_null(lists.value_lengths(), 0), np.int64)


def _tokens(cells: pa.Array, declared: Input) -> tuple[pa.Array, Counts, NDArray[np.bool_]]:
    """All the lists' items, each list's length, and which cells hold no list at all."""
    cells = cells if is_list(cells) else simplified(cells)
    empty = cells.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_string(cells.type):
        cells = split_lists(cells, declared)
    if is_list(cells):
        return cells.flatten(), list_lengths(cells), empty
    return cells.drop_null(), (~empty).astype(np.int64), empty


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


def _without(values: pa.Array, lengths: Counts, padding: int) -> tuple[pa.Array, Counts]:
    kept = values.to_numpy() != padding
    kept_before = np.append(0, kept.cumsum())
    return values.filter(kept), np.diff(kept_before[np.append(0, lengths.cumsum())])


def _last(values: pa.Array, lengths: Counts, kept: Counts) -> tuple[pa.Array, Counts]:
    if kept.sum() == len(values):
        return values, lengths
    to_end = np.repeat(lengths.cumsum(), lengths) - np.arange(len(values))
    return values.filter(to_end <= kept.repeat(lengths)), kept
