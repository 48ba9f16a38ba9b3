"""Turns an Arrow column of single values, text or typed, into int64 ids or float32 numbers."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nestc_runtime.data import scan
from nestc_runtime.data.numbers import GROUPED, THOUSANDS_POINTS, ambiguous, read_float, read_id
from nestc_runtime.spec import Input

_NO_TEXT = pa.scalar(None, pa.string())
_EMPTY = pa.scalar("", pa.string())
_LONGEST_SHOWN = 60
_UUID_BYTES = 16
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()


class CellError(Exception):
    """What is wrong with one cell of a column. Whoever knows its file and line reports it."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def read_values(cells: pa.Array, declared: Input) -> pa.Array:
    cells = simplified(cells)
    if declared.positive:
        return _filled(_is_positive(cells, declared.positive), declared)
    if "float" in declared.kind:
        return _filled(_floats(cells), declared)
    if declared.hash is None:
        return _filled(_ids(cells), declared)
    if declared.missing is not None:
        return _filled(_keys(cells), declared)
    return pc.fill_null(_keys(cells), _keys_of_text(pa.repeat(_EMPTY, 1))[0])


def simplified(cells: pa.Array) -> pa.Array:
    """Integers, floats or trimmed text, with null for every empty cell."""
    if pa.types.is_integer(cells.type):
        return cells
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_nan(cells.cast(pa.float64())), pa.scalar(None, cells.type), cells)
    if pa.types.is_dictionary(cells.type):
        return simplified(cells.dictionary_decode())
    if pa.types.is_decimal(cells.type):  # a whole one in its digits, whatever the column's scale
        return pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+$|^(0)E-[0-9]+$", r"\1")
    if getattr(cells.type, "extension_name", None) == "arrow.uuid":
        return read_each(cells.storage, lambda raw: str(UUID(bytes=raw)), pa.string())
    if cells.type == pa.binary(_UUID_BYTES):
        cells = read_each(cells, _uuid_or_text, pa.string())
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    except pa.ArrowException:
        raise CellError(0, f"values of type {cells.type} are neither numbers nor text") from None
    return pc.if_else(pc.equal(text, _EMPTY), _NO_TEXT, text)


def is_text(cells: pa.Array) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in _TEXT_TYPES


def as_text(cells: pa.Array) -> pa.StringArray:
    """Takes what `simplified` gives. A whole float is written in its digits."""
    if not pa.types.is_floating(cells.type):
        return cells.cast(pa.string())
    values = cells.cast(pa.float64())
    whole = values.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(pc.equal(values, pc.floor(values)), whole, cells.cast(pa.string()))


def _uuid_or_text(raw: bytes) -> str:
    """A random UUID always has a byte that is not ASCII."""
    return raw.decode() if re.fullmatch(rb"[\w .:/@-]+", raw) else str(UUID(bytes=raw))


def text_buffers(cells: pa.StringArray) -> tuple[scan.Bytes, scan.Offsets]:
    """The bytes of all the cells, and where each starts and ends."""
    _, starts, data = cells.buffers()
    text = np.frombuffer(data or b"", np.uint8)
    offsets = np.frombuffer(starts, np.int32, len(cells) + 1, 4 * cells.offset)
    # numba would compile once more for each mix of writable and read-only arguments.
    text.flags.writeable = offsets.flags.writeable = False
    return text, offsets


def refuse(cells: pa.Array, wrong: pa.BooleanArray, cause: str) -> None:
    """Raises for the first wrong cell, if there is one."""
    if error := first_wrong(cells, wrong, cause):
        raise error


def first_wrong(cells: pa.Array, wrong: pa.BooleanArray, cause: str) -> CellError | None:
    if not wrong.true_count:
        return None
    row = pc.index(wrong, True).as_py()
    return CellError(row, f"{_quoted(cells[row].as_py())} {cause}")


def refuse_thousands_points(cells: pa.StringArray) -> None:
    """For a column that also holds the like of 1.250,75, where 1.250 is hardly a decimal."""
    text = pc.utf8_trim_whitespace(cells)
    doubtful = pc.and_(
        pc.match_substring_regex(text, f"^{GROUPED}$"), pc.match_substring(text, ".")
    )
    refuse(text, doubtful, ambiguous("."))


def _quoted(cell: object) -> str:
    text = str(cell).replace("\n", " ")
    return f"`{text[:_LONGEST_SHOWN]}...`" if len(text) > _LONGEST_SHOWN else f"`{text}`"


def _filled(values: pa.Array, declared: Input) -> pa.Array:
    if not values.null_count:
        return values
    if declared.missing is None:
        row = pc.index(values.is_null(), True).as_py()
        raise CellError(row, "the value is missing; give the input `missing = VALUE` to allow that")
    missing = pa.scalar(declared.missing)
    return pc.fill_null(values, missing.cast(values.type, safe=False))


def _is_positive(cells: pa.Array, positive: tuple[str, ...]) -> pa.Array:
    texts = pa.array([unicodedata.normalize("NFC", text.strip()) for text in positive])
    is_positive = pc.is_in(_composed(as_text(cells)), texts).cast(pa.float32())
    return pc.if_else(cells.is_null(), None, is_positive)


def _floats(cells: pa.Array) -> pa.Array:
    try:
        values = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        values = read_each(cells, _read_float_or_suggest, pa.float64())
        if pc.match_substring_regex(cells, f"^{THOUSANDS_POINTS}$").true_count:
            refuse_thousands_points(cells)
    values = values.cast(pa.float32(), safe=False)
    if pc.is_finite(values).false_count:
        refuse(cells, pc.is_inf(values), "is not finite as a 32-bit float")
        values = simplified(values)
    return values


def _ids(cells: pa.Array) -> pa.Array:
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.int64(), safe=False)
    if pa.types.is_floating(cells.type):
        values = cells.cast(pa.float64())
        refuse(cells, pc.not_equal(values, pc.floor(values)), "is not a whole number")
        _refuse_rounded(cells)
        return values.cast(pa.int64())
    try:
        return cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return read_each(cells, _read_id_or_suggest_hash, pa.int64())


def _read_id_or_suggest_hash(cell: str) -> int | None:
    try:
        return read_id(cell)
    except ValueError as error:
        hint = (
            "; an input with `hash = n` takes any text" if cell[0].isalpha() else _list_hint(cell)
        )
        raise ValueError(f"{error}{hint}") from None


def _read_float_or_suggest(cell: str) -> float | None:
    try:
        return read_float(cell)
    except ValueError as error:
        words = '; a `float` with `positive = ["TEXT"]` reads texts as 1 and 0'
        raise ValueError(f"{error}{words if cell[0].isalpha() else _list_hint(cell)}") from None


def _list_hint(cell: str) -> str:
    found = re.match(r"-?[0-9.]+([^\w\s.,|:+-])-?[0-9]", cell)
    return f'; a list with `separator = "{found[1]}"` is split there' if found else ""


def _refuse_rounded(cells: pa.Array) -> None:
    exact = 2.0 ** (np.finfo(f"f{cells.type.byte_width}").nmant + 1)
    rounded = pc.greater_equal(pc.abs(cells.cast(pa.float64())), pa.scalar(exact, pa.float64()))
    refuse(cells, rounded, "has lost its last digits as a float; store ids as integers or text")


def _keys(cells: pa.Array) -> pa.Array:
    if pa.types.is_integer(cells.type):
        return _ids(cells)
    if pa.types.is_floating(cells.type):
        _refuse_rounded(cells)
    return _keys_of_text(_composed(as_text(cells)))


def _composed(cells: pa.StringArray) -> pa.StringArray:
    """An accented letter is one character or two, depending on what saved the file."""
    if not pc.string_is_ascii(cells).false_count:
        return cells
    return read_each(cells, partial(unicodedata.normalize, "NFC"), pa.string())


def _keys_of_text(cells: pa.StringArray) -> pa.Array:
    empty = cells.is_null().to_numpy(zero_copy_only=False) if cells.null_count else None
    keys = np.empty(len(cells), np.int64)
    scan.fill_keys(*text_buffers(cells), keys)
    return pa.array(keys, mask=empty)


def read_each(cells: pa.Array, read: Callable[[Any], object], kind: pa.DataType) -> pa.Array:
    """The slow way, once for each distinct cell."""
    encoded = cells.dictionary_encode()
    values = []
    for cell in encoded.dictionary.to_pylist():
        try:
            values.append(read(cell))
        except ValueError as error:
            raise CellError(pc.index(cells, cell).as_py(), f"{_quoted(cell)} {error}") from None
    return pa.array(values, kind).take(encoded.indices)
