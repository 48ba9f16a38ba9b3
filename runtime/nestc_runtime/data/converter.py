"""Turns chunks into the inputs' values, and warns of cells that look wrong."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from nestc_runtime.data.chunk import Chunk, Values
from nestc_runtime.data.columns import read_column
from nestc_runtime.data.doubts import Check, checks_for, find_changed_key, find_unescaped
from nestc_runtime.errors import warn
from nestc_runtime.spec import Input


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
