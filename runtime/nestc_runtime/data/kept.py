"""Reads the columns that `nestc predict --keep` copies, as the files hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from nestc_runtime.data.chunk import Chunk
from nestc_runtime.data.opening import open_files
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.request import column_number
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_ANY_TEXT = 1  # as a `hash`, it tells the reader that a cell need not be a number


class KeptColumns:
    """Gives the rows of some data in turn. Parquet's columns keep their types, and text is text.

    The files are opened again for the inputs and these columns together, so they have the same
    layout and the same rows as they have for the model.
    """

    def __init__(self, data: FileData, columns: Sequence[str]) -> None:
        self._columns = columns
        kept = [_as_input(column, data) for column in columns]
        needed = list(dict.fromkeys([*data.request.needed, *kept]))
        self._places = [needed.index(each) for each in kept]
        files = open_files(data.paths, replace(data.request, needed=needed))
        self._tables = self._read(chunk for file in files for chunk in file.chunks())
        self._left = next(self._tables)

    def take(self, rows: int) -> pa.Table:
        """The next so many rows."""
        while len(self._left) < rows:
            self._left = pa.concat_tables([self._left, next(self._tables)])
        taken, self._left = self._left[:rows], self._left[rows:]
        return taken

    def _read(self, chunks: Iterator[Chunk]) -> Iterator[pa.Table]:
        """One file is written, so every column takes the type that it has in the first."""
        types: dict[str, pa.DataType] = {}
        for chunk in filter(len, chunks):
            table = {}
            for name, place in zip(self._columns, self._places, strict=True):
                cells = chunk.cells.column(chunk.rows, place)
                cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
                try:
                    table[name] = cells.cast(types.setdefault(name, cells.type))
                except pa.ArrowException as error:
                    where = chunk.cells.locate(int(chunk.rows[0]), place)
                    cause = f"`{name}` is {cells.type} from here on, but was {types[name]}"
                    raise DataError(f"{where}: {cause}: {error}") from error
            yield pa.table(table)


def _as_input(column: str, data: FileData) -> Input:
    """A column is given by its name or its number from 1, or with no header by its input's name."""
    number = int(column) if column.isdecimal() else 0
    if not data.has_headers:
        for declared in data.request.declared:
            if column in (declared.name, str(declared.column)):
                return declared
        if not (number and all(map(column_number, data.request.needed))):
            raise DataError(
                f"cannot keep `{column}`: the data has no header, so --keep takes an input's name "
                "or, if the inputs have `column = N`, a column's number"
            )
    return Input(column, "id", hash=_ANY_TEXT, column=number or column)
