"""`nestc eval` and `nestc predict` on one rank: a checkpoint's model reads some data."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from pyarrow.types import is_primitive
from torch import Tensor

from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.core.arrays import starts_of
from nestc_runtime.data.columns import is_list
from nestc_runtime.data.kept import KeptColumns
from nestc_runtime.data.shares import Batch
from nestc_runtime.dense.graph import Output
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import NestError, reporting_os_errors
from nestc_runtime.job.folder import Report
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Evaluation, Inference
from nestc_runtime.model.ranking import require_finite

_BYTES_AT_ONCE = 16 << 20


def evaluate(rank: Rank, task: Evaluation) -> Report:
    spec, network = rank.spec, rank.network
    data = rank.files(task, task.data, spec.evaluate)
    samples = torch.zeros(1, dtype=torch.int64)

    def counted(batch: Batch) -> Batch:
        samples.add_(_rows_in(batch))
        return batch

    with rank.trained(task.checkpoint) as (trainer, checkpoint):
        metrics = trainer.evaluate(map(counted, data.batches()))
    network.all_reduce(samples)
    return {"metrics": metrics, "samples": int(samples)} | _origin(checkpoint, network)


def predict(rank: Rank, task: Inference) -> Report:
    """Rank 0 writes every rank's outputs, in the order of the data."""
    spec, network = rank.spec, rank.network
    data = rank.files(task, task.data, spec.predict)
    kept = KeptColumns(data, task.keep) if task.keep and rank.leads else None
    with ExitStack() as stack:
        file = stack.enter_context(output_file(Path(task.output))) if rank.leads else None
        with rank.trained(task.checkpoint) as (trainer, checkpoint):
            rows = 0
            for own in trainer.predict(data.batches()):
                outputs = {name: _gathered(output, network) for name, output in own.items()}
                for name, output in outputs.items():
                    require_finite(f"the output `{name}`", output, rows)
                rows += _rows_in(outputs)
                if file:
                    file.add(outputs, kept and kept.take(_rows_in(outputs)))
    return {"samples": rows} | _origin(checkpoint, network)


def _origin(checkpoint: Checkpoint, network: Network) -> Report:
    steps = checkpoint.manifest.steps
    return {"steps": steps, "ranks": network.size, "checkpoint": str(checkpoint.folder)}


def _rows_in(columns: Batch) -> int:
    column = next(iter(columns.values()))
    return len(column if isinstance(column, Tensor) else column[1])


def _gathered(output: Output, network: Network) -> Output:
    def joined(own: Tensor) -> Tensor:
        return torch.cat(list(network.all_gather(own)))

    return joined(output) if isinstance(output, Tensor) else (joined(output[0]), joined(output[1]))


class OutputFile:
    """Predictions, with a row for each sample and a column for each `output`."""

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
