"""Reads data files into plain Python values."""

from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share


def samples_of(batch):
    """A tuple for each sample of a batch."""
    columns = []
    for value in batch.values():
        if isinstance(value, tuple):
            columns.append([part.tolist() for part in value[0].split(value[1].tolist())])
        else:
            columns.append(value.tolist())
    return list(zip(*columns, strict=True))


def read_rows(source, declared, needed=None):
    data = FileData(source, declared, needed or declared, Share(batch=4))
    return [sample for batch in data.batches() for sample in samples_of(batch)]
