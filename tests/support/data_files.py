"""Reads data files into plain Python values."""

import pyarrow as pa

from nestc_runtime.data.columns import read_column
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.spec import Input


def keys(*texts):
    """Those that `id(hash = n)` gives these cells."""
    return read_column(pa.array(texts, pa.string()), Input("", "id", hash=1)).to_pylist()


def samples_of(batch):
    """A tuple for each sample of a batch."""
    columns = []
    for value in batch.values():
        if isinstance(value, tuple):
            columns.append([part.tolist() for part in value[0].split(value[1].tolist())])
        else:
            columns.append(value.tolist())
    return list(zip(*columns, strict=True))


def read_rows(source, declared, needed=None, **options):
    data = FileData(source, declared, needed or declared, Share(batch=4), **options)
    return [sample for batch in data.batches() for sample in samples_of(batch)]
