"""Turns an Arrow column, text or typed, into an input's values: one a sample, or a list.

Most lists in text are split by pyarrow. Those with quoted items, or printed by Python, numpy,
torch, R or Scala, are taken apart one at a time.
"""

import ast
import functools
import json
import re
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nestc_runtime.data.values import CellError, read_each, read_values, refuse, simplified
from nestc_runtime.spec import Input

Counts = NDArray[np.int64]
_BRACKETED = r"(?s)^(?:\[(.*)\]|\((.*)\)|\{(.*)\})$"
_BRACKETED_ONCE = r"^(?:\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\})$"  # not `(500) Days|Up (2009)`
_GAP_CAUSE = "has a gap between two separators"

# pyarrow matches these, to find the cells that need more than splitting.
_PRINTED = r"""['"…]|\w\(|\.\.\.|^\[\s*[\[(]|^\{.*:"""
_PRINTED_IDS = r"|^[\[({].*[0-9](?:\.[\s,\])}]|\.[0-9]*e\+|L)|^\[[^\]]*$"
_STARTS_AS_PRINTED = r"^[\[({]|^[\w.]+\("
_PLAINLY_QUOTED = r"""^\[(?:(?:'[\w:-]+'|"[\w:-]+")(?:, ?| |\]$))+$"""

_QUOTED = r"""[ub]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_SCALAR = rf"(?:(?:np|numpy)\.\w+|tensor|Decimal|UUID)\(({_QUOTED}|[^\s,()\[]+)[^()]*+\)"
_ARRAY = re.compile(r"[A-Za-z_][\w.]*+\(\s*+(\[.*\])(?:,\s*+\w+=[^\[\]]*)?\)", re.DOTALL)
_CALL = re.compile(r"(?:WrappedArray|ArraySeq|ArrayBuffer|List|Vector|c|set)\((.*)\)", re.DOTALL)
_NESTED = re.compile(
    rf"\[\s*+(?:[\w.]++\(\[|(?:\[.*\]|\(.*\))\s*+\]$)|\{{\s*+(?:{_QUOTED}|[0-9]++)\s*+:", re.DOTALL
)
_UNCLOSED = re.compile(r"\[[^\]]*(?:\.\.\.|…)|\[[0-9\s,.-]++|\[['\"][^\]]*+", re.DOTALL)
_NUMBERS = re.compile(r"(?:[\W0-9]|(?<=[0-9.])[eL]|\bnan\b)*+")
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)[.L]|-?[0-9]\.([0-9]*)e\+([0-9]{2})")
_ROUNDED_DECIMALS = 4  # torch prints this many, and numpy up to 8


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


def split_lists(cells: pa.StringArray, declared: Input) -> pa.ListArray:
    """Takes trimmed text. An empty cell, which is null, has no items."""
    separator = declared.separator
    pattern = _PRINTED + (_PRINTED_IDS if declared.kind == "ids" else "")
    printed = pc.match_substring_regex(cells, pattern)
    if printed.true_count and separator:
        printed = pc.and_(printed, pc.match_substring_regex(cells, _STARTS_AS_PRINTED))
    elif printed.true_count:
        printed = pc.and_not(printed, pc.match_substring_regex(cells, _PLAINLY_QUOTED))
    plain = pc.if_else(printed, None, cells) if printed.true_count else cells
    refuse(plain, pc.match_substring_regex(plain, _gap(separator)), _GAP_CAUSE)
    lists = split_at_separators(plain, separator)
    if not printed.true_count:
        return lists
    read = functools.partial(_printed_items, declared=declared)
    return pc.coalesce(read_each(pc.if_else(printed, cells, None), read, lists.type), lists)


def split_at_separators(cells: pa.StringArray, separator: str | None) -> pa.ListArray:
    """With no separator of the input's own, at spaces, commas and `|`."""
    bracketed = pc.match_substring_regex(cells, _BRACKETED_ONCE if separator else _BRACKETED)
    if bracketed.true_count:
        cells = pc.if_else(bracketed, pc.utf8_slice_codeunits(cells, 1, -1), cells)
    if separator:
        between = _literal(separator)
        cells = simplified(pc.replace_substring_regex(cells, rf"^\s*{between}|{between}\s*$", ""))
        if separator == " ":
            return pc.split_pattern_regex(cells, " +")
        return pc.split_pattern(cells, separator)
    spaced = pc.replace_substring(pc.replace_substring(cells, ",", " "), "|", " ")
    lists = pc.ascii_split_whitespace(simplified(spaced))
    return pa.ListArray.from_arrays(lists.offsets, pc.ascii_trim(lists.values, "'\""))


def _literal(text: str) -> str:
    """As a pattern for both pyarrow and Python."""
    return "".join(f"\\x{ord(c):02x}" if c.isascii() else c for c in text)


def _gap(separator: str | None) -> str:
    if separator == " ":
        return r"\b\B"  # never: several spaces are one separator
    between = _literal(separator) if separator else "[,|]"
    return rf"{between}\s*{between}"


def _printed_items(cell: str, declared: Input) -> list[str]:
    if found := _ARRAY.fullmatch(cell):
        cell = found[1]
    elif found := _CALL.fullmatch(cell):
        cell = f"[{found[1]}]"
    if _NESTED.match(cell):
        raise ValueError("holds lists or pairs, where a list of single values is expected")
    if declared.hash and _UNCLOSED.fullmatch(cell):
        raise ValueError("is cut short: its bracket is not closed")
    once = declared.separator and not cell.startswith("[")
    bracketed = bool(re.match(_BRACKETED_ONCE if once else _BRACKETED, cell))
    inside, items, end = cell[1:-1] if bracketed else cell, [], 0
    has_only_numbers = bracketed and bool(_NUMBERS.fullmatch(inside))  # `[3L, XL]` is text
    for found in _item_pattern(declared.separator).finditer(inside):
        if re.search(_gap(declared.separator), inside[end : found.start()]):
            raise ValueError(_GAP_CAUSE)
        end, (scalar, quoted, bare) = found.end(), found.groups()
        item = scalar or quoted or (bare or "").strip()
        if quoted or (scalar and scalar[-1] in "'\""):
            items.append(_unquoted(item))
        elif item:
            if bracketed and item in ("...", "…"):
                raise ValueError("is cut short: `...` is not a number or an id; write it in full")
            is_id = declared.kind == "ids" and (scalar or has_only_numbers)
            item = _in_digits(item) if is_id else item
            items.append(item if declared.separator else item.strip("'\""))
    return items


@functools.cache
def _item_pattern(separator: str | None) -> re.Pattern[str]:
    between = _literal(separator) if separator else r"[\s,|]"
    ends = rf"(?= *(?:{between}|$))"
    item = rf"{_SCALAR}{ends}|({_QUOTED}){ends}|((?:(?!{between}).)++)"
    return re.compile(rf"(?:^|(?<={between}))\s*+(?:{item})", re.ASCII | re.DOTALL)


def _unquoted(item: str) -> str:
    if "\\" in item:
        with suppress(ValueError, SyntaxError):
            value = json.loads(item) if item[0] == '"' else ast.literal_eval(item)
            return value.decode() if isinstance(value, bytes) else str(value.encode().decode())
    return item.lstrip("ub")[1:-1]


def _in_digits(item: str) -> str:
    """An id that was printed as `5.`, `5.e+00` or `5L`, in its digits."""
    if not (found := _WHOLE_FLOAT.fullmatch(item)):
        return item
    if found[1]:
        return found[1]
    if int(found[3]) > len(found[2]) >= _ROUNDED_DECIMALS:
        raise ValueError(f"holds `{item}`, which has lost its last digits; write ids in full")
    number = Decimal(item)
    return str(int(number)) if number == int(number) else item
