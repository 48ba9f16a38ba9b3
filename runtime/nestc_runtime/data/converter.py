"""Turns chunks into the inputs' values, and warns of cells that are probably not read as meant.

Each check takes a column that `read_column` has accepted, and gives the first such cell, if any.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nestc_runtime.data.chunk import Chunk, Values
from nestc_runtime.data.columns import (
    is_list,
    list_lengths,
    read_column,
    split_at_separators,
    split_lists,
)
from nestc_runtime.data.numbers import has_lost_digits
from nestc_runtime.data.values import (
    CellError,
    as_text,
    first_wrong,
    is_text,
    read_each,
    simplified,
)
from nestc_runtime.errors import warn
from nestc_runtime.spec import Input

Check = Callable[[pa.Array, Input], CellError | None]

_EXPONENT = r"(?:^|[^\w.])([0-9](?:[.,][0-9]+[eE]\+?|[eE]\+)[1-9][0-9])\b"
_WEIGHT = r"[^\s:]:-?[0-9]*\.[0-9]+(?:e-?[0-9]+)?(?:$|[^0-9.:])"
_TIME_OF_DAY = r"[0-9]:[0-9]{2}:[0-9]{2}\."
_OTHER_SEPARATOR = r"[\^;\x01-\x08\x0e-\x1f]|^[0-9]+(?:[#&+/~][0-9]+)+$"
_QUOTED = r"""'[^']*'|"[^"]*\""""
_TWO_WORDS = r"[^\s,|\[({] +[^\s,|\])}]"
_NEW_KEY = (
    "has another key than in nestc 0.1.0, which misread such cells and wrote this checkpoint; "
    "what the model learnt for them is not used"
)


class Converter:
    """Each kind of warning is given once for each input, at the first cell that has it."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._checks = [checks_for(declared) for declared in inputs]
        self._escapes_matter: list[bool] = [False] * len(inputs)

    def warn_of_changed_keys(self) -> None:
        for column, declared in enumerate(self._inputs):
            if declared.hash:
                self._checks[column].append(find_changed_key)
                self._escapes_matter[column] = True

    def read(self, chunk: Chunk) -> list[Values | pa.Array]:
        done: dict[int, Values | pa.Array] = chunk.cells.parse_fast_path(chunk.rows, self._inputs)
        for column, declared in enumerate(self._inputs):
            if column not in done:
                done[column] = chunk.convert(
                    column, declared.name, partial(self._read, chunk, column)
                )
            if chunk.has_escapes and self._escapes_matter[column]:
                cells = chunk.cells.column(chunk.rows, column)
                self._escapes_matter[column] = not self._warns(chunk, column, cells, find_unescaped)
        return [done[column] for column in range(len(done))]

    def check(self, chunk: Chunk, column: int, cells: pa.Array) -> None:
        checks = self._checks[column]
        checks[:] = [check for check in checks if not self._warns(chunk, column, cells, check)]

    def _read(self, chunk: Chunk, column: int, cells: pa.Array) -> pa.Array:
        values = read_column(cells, self._inputs[column])
        self.check(chunk, column, cells)
        return values

    def _warns(self, chunk: Chunk, column: int, cells: pa.Array, check: Check) -> bool:
        declared = self._inputs[column]
        if doubt := check(cells, declared):
            warn(chunk.describe(column, declared.name, doubt))
        return doubt is not None


def checks_for(declared: Input) -> list[Check]:
    if declared.positive:
        return [_find_nearly_positive]
    if not declared.hash:
        return []
    if declared.kind == "id":
        return [_find_lost_digits]
    return [
        _find_lost_digits,
        _find_weight,
        *([] if declared.separator else [_find_other_separator]),
    ]


def _of_items(check: Check) -> Check:
    """Makes a check on single values take typed lists too."""

    def checked(cells: pa.Array, declared: Input) -> CellError | None:
        if not is_list(cells):
            return check(cells, declared)
        if (doubt := check(cells.flatten(), declared)) is not None:
            doubt.row = int(np.searchsorted(list_lengths(cells).cumsum(), doubt.row, side="right"))
        return doubt

    return checked


@_of_items
def _find_lost_digits(cells: pa.Array, declared: Input) -> CellError | None:
    if not is_text(cells):
        return None
    text = simplified(cells)
    candidates = pc.if_else(pc.match_substring_regex(text, _EXPONENT), text, None)

    def is_rounded(cell: str) -> bool:
        return any(map(has_lost_digits, re.findall(_EXPONENT, cell)))

    cause = "has lost its last digits, so different ids may share its key; write ids in full"
    return first_wrong(text, read_each(candidates, is_rounded, pa.bool_()), cause)


@_of_items
def _find_weight(cells: pa.Array, declared: Input) -> CellError | None:
    if not is_text(cells):
        return None
    text = simplified(cells)
    wrong = pc.match_substring_regex(text, _WEIGHT)
    if wrong.true_count:
        wrong = pc.and_not(wrong, pc.match_substring_regex(text, _TIME_OF_DAY))
    cause = (
        "looks like `id:weight`, and each weight gives its id another key; "
        "write the ids and the weights as two columns"
    )
    return first_wrong(text, wrong, cause)


def _find_other_separator(cells: pa.Array, declared: Input) -> CellError | None:
    if not is_text(cells):
        return None
    text = simplified(cells)
    if not pc.match_substring_regex(text, f"{_OTHER_SEPARATOR}|[,|]").true_count:
        return None
    bare = pc.replace_substring_regex(text, _QUOTED, "x")
    has_words = pc.and_(*(pc.match_substring_regex(bare, each) for each in (_TWO_WORDS, "[,|]")))
    has_words = pc.and_not(has_words, pc.match_substring_regex(bare, r"\w\(\["))  # numpy's padding
    cause = (
        "is split at spaces, commas and `|`, which does not seem to be how it was written; "
        'give the input its own separator, as in `separator = "^"`'
    )
    wrong = pc.or_(has_words, pc.match_substring_regex(bare, _OTHER_SEPARATOR))
    return first_wrong(text, wrong, cause)


def _find_nearly_positive(cells: pa.Array, declared: Input) -> CellError | None:
    def relaxed(text: pa.Array) -> pa.Array:
        return pc.utf8_trim(pc.utf8_lower(text), ".'\"")

    text, positive = as_text(simplified(cells)), pa.array(declared.positive)
    nearly = pc.and_not(pc.is_in(relaxed(text), relaxed(positive)), pc.is_in(text, positive))
    return first_wrong(text, nearly, "reads as 0, though it is nearly one of the `positive` texts")


@_of_items
def _find_changed_value(cells: pa.Array, declared: Input) -> CellError | None:
    """Decimals and UUIDs were hashed as pyarrow's cast spells them."""
    if is_text(cells) or pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return None
    try:
        before = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0$", "")
    except pa.ArrowException:
        return None  # it was refused
    now = simplified(cells)
    return first_wrong(now, pc.not_equal(now, pc.utf8_trim_whitespace(before)), _NEW_KEY)


def find_changed_key(cells: pa.Array, declared: Input) -> CellError | None:
    """A cell of a hashed input whose keys are not those that nestc 0.1.0 gave it."""
    if declared.kind == "id" or not is_text(cells):
        return _find_changed_value(cells, declared)
    text = simplified(cells)
    before, now = split_at_separators(text, None), split_lists(text, declared)
    joined = (pc.binary_join(lists, "\0") for lists in (before, now))
    return first_wrong(text, pc.not_equal(*joined), _NEW_KEY)


def find_unescaped(cells: pa.Array, declared: Input) -> CellError | None:
    """In text with Spark's escapes, which nestc 0.1.0 kept in the cell."""
    if not is_text(cells):
        return None
    return first_wrong(cells, pc.match_substring_regex(cells, r'(?:^|[^\\])"'), _NEW_KEY)
