"""Reads JSON Lines: an object on each line, whose keys are the columns.

pyarrow's reader wants one type for each key, which real logs do not keep to, and it turns dates
and long integers into other values. Here a number keeps its text, and reads as it would in a CSV.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from nestc_runtime.data import limits
from nestc_runtime.data.blocks import Block, locate_line, read_blocks
from nestc_runtime.data.chunk import WHOLE, ArrowCells, Chunk, Part
from nestc_runtime.data.files import DataPath
from nestc_runtime.data.request import ColumnNames, Request, column_name, column_number
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_FIRST_LINE = re.compile(rb'\s*+\{ *+(?:"[^"\n]*+" *+:[^\n]*)?\}[ \t]*+\n')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_Objects = dict[int, dict[str, Any]]  # by line


def is_json_lines(first: Block) -> bool:
    return bool(_FIRST_LINE.match(first.text)) and b'":' in first.text.replace(b" ", b"")


class JsonLinesFile:
    is_text = True

    def __init__(self, path: DataPath, request: Request, first: Block, can_be_cut: bool) -> None:
        self._path, self._request, self._can_be_cut = path, request, can_be_cut
        for declared in filter(column_number, request.needed):
            cause = f"the keys of JSON Lines have no order, so `{declared.name}` must name its key"
            raise DataError(f"{path}: {cause}")
        self.names = _keys(self._objects(first))
        """Those near the start. A row may leave out any key."""
        self.estimated_rows = round(first.count / first.progress)

    def part_starts(self, part_bytes: int) -> list[int]:
        return list(range(0, self._path.stat().st_size, part_bytes)) if self._can_be_cut else [0]

    def chunks(self, part: Part = WHOLE) -> Iterator[Chunk]:
        with closing(read_blocks(self._path, part)) as blocks:
            for block in blocks:
                if not block.text.isspace():
                    yield self._chunk(part, self._objects(block))

    def _chunk(self, part: Part, objects: _Objects) -> Chunk:
        path, needed, keys = self._path, self._request.needed, _keys(objects)
        places = map(ColumnNames(str(path), keys, self._request).find, needed)
        found = [
            column_name(declared) if place is None else keys[place]
            for declared, place in zip(needed, places, strict=True)
        ]
        columns = [self._column(objects, *each) for each in zip(found, needed, strict=True)]
        lines = np.array(list(objects))
        cells = ArrowCells(
            columns, lambda row, n: f"{locate_line(path, part, lines[row])}: key `{found[n]}`"
        )
        return Chunk(cells, np.arange(len(lines)))

    def _objects(self, block: Block) -> _Objects:
        lines = enumerate(block.lines(), block.first_line)
        return {line: self._object(line, text) for line, text in lines if not text.isspace()}

    def _object(self, line: int, text: str) -> dict[str, Any]:
        if _is_too_deep(text):
            cause = f"JSON is nested deeper than the limit of {limits.NESTING}"
        else:
            try:
                found = _DECODER.decode(text.rstrip())
            except json.JSONDecodeError as error:
                cause = f"not valid JSON at character {error.colno}: {error.msg}"
            else:
                if isinstance(found, dict) and len(found) <= limits.COLUMNS:
                    return found
                cause = f"expected a JSON object, with keys up to the limit of {limits.COLUMNS:,}"
        raise DataError(f"{self._path}:{line}: {cause}")

    def _column(self, objects: _Objects, key: str, declared: Input) -> pa.Array:
        """Text, or lists of text."""
        cells = [row.get(key) for row in objects.values()]
        for kind in (pa.string(), pa.list_(pa.string())):
            if _all_are(cells, list if pa.types.is_list(kind) else str):
                try:
                    return pa.array(cells, kind)
                except (pa.ArrowException, UnicodeError):
                    break
        texts = []
        for line, cell in zip(objects, cells, strict=True):
            try:
                texts.append(_as_text(cell, declared))
            except ValueError as error:
                where = f"{self._path}:{line}: key `{key}` (`{declared.name}`)"
                raise DataError(f"{where}: {error}") from None
        return pa.array(texts, pa.string())


def _keys(objects: _Objects) -> list[str]:
    return list({key: None for row in objects.values() for key in row})


def _all_are(cells: list[Any], kind: type) -> bool:
    return set(map(type, cells)) <= {kind, type(None)}


def _as_text(cell: object, declared: Input) -> bytes | None:
    """A cell of a column whose types are mixed, as a CSV would hold it."""
    items = cell if isinstance(cell, list) and declared.kind not in ("id", "float") else [cell]
    if any(isinstance(item, dict | list) for item in items):
        raise ValueError("holds an object or a list, where a number or text is expected")
    texts = [str(item).lower() if isinstance(item, bool) else item or "" for item in items]
    if isinstance(cell, list):
        quoted = (json.dumps(text, ensure_ascii=False) for text in texts)
        return f"[{(declared.separator or ',').join(quoted)}]".encode()
    return None if cell is None else str(texts[0]).encode()


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= limits.NESTING:
        return False
    brackets = re.sub(r"[^\[\]{}]++", "", _STRING.sub("", text))
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    return any(depth > limits.NESTING for depth in depths)
