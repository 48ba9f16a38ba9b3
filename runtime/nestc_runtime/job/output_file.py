"""A file of predictions, with a row for each sample and a column for each `output`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from pyarrow.types import is_primitive
from torch import Tensor

from nestc_runtime.core.arrays import starts_of
from nestc_runtime.data.columns import is_list
from nestc_runtime.dense.graph import Output
from nestc_runtime.errors import NestError, reporting_os_errors

_BYTES_AT_ONCE = 16 << 20


class OutputFile:
    def __init__(self, file: BinaryIO, as_text: bool) -> None:
        self._file, self._as_text = file, as_text
        self._writer: pa.csv.CSVWriter | pa.parquet.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._bytes = 0

    def add(self, outputs: Mapping[str, Output], kept: pa.Table | None = None) -> None:
        """The columns that are `kept` from the data come first."""
        columns = {name: self._kept(name, kept[name]) for name in kept.column_names} if kept else {}
        table = pa.table(columns | {name: self._column(each) for name, each in outputs.items()})
        self._waiting.append(table)
        self._bytes += table.nbytes
        if self._bytes >= _BYTES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            table = pa.concat_tables(self._waiting)
            writer = pa.csv.CSVWriter if self._as_text else pa.parquet.ParquetWriter
            self._writer = self._writer or writer(self._file, table.schema)
            self._writer.write_table(table)
            self._waiting, self._bytes = [], 0

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _kept(self, name: str, cells: pa.ChunkedArray) -> pa.Array:
        column = cells.combine_chunks()
        try:
            column = self._lists(column) if is_list(column) else column
            return (
                column.cast(pa.string())
                if self._as_text and not is_primitive(column.type)
                else column
            )
        except pa.ArrowException as error:
            cause = f"CSV cannot hold the column `{name}`, which is {cells.type}"
            raise NestError(f"{cause}; write a .parquet file") from error

    def _column(self, output: Output) -> pa.Array:
        if isinstance(output, Tensor):
            return self._vectors(output)
        offsets = pa.array(starts_of(output[1].numpy()), pa.int32())
        return self._lists(pa.ListArray.from_arrays(offsets, self._vectors(output[0])))

    def _vectors(self, values: Tensor) -> pa.Array:
        numbers, width = pa.array(values.numpy().ravel()), values.shape[1]
        if width == 1:
            return numbers
        return self._lists(pa.FixedSizeListArray.from_arrays(numbers, width))

    def _lists(self, lists: pa.Array) -> pa.Array:
        if not self._as_text:
            return lists
        items = pc.binary_join(lists.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", items, "]", "")


@contextmanager
def output_file(path: Path) -> Iterator[OutputFile]:
    """CSV if its name ends so, and otherwise Parquet. The command moves it into place."""
    with reporting_os_errors("cannot write the predictions"), path.open("wb") as file:
        output = OutputFile(file, as_text=path.suffix.lower() == ".csv")
        try:
            yield output
            output.flush()
        finally:
            output.close()
