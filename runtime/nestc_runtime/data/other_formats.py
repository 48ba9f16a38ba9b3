"""Names the formats that are not read, each with a way to convert it."""

import re
from itertools import islice

from nestc_runtime.data.blocks import Block, first_bytes
from nestc_runtime.data.files import DataPath
from nestc_runtime.errors import DataError

_HEAD_BYTES = 512
_SAMPLE_LINES = 20
_SAVE = "and save it with pyarrow.parquet.write_table"
_SIGNATURES = {
    rb"[\0-\xff]{4}\0\0\0\0[\0-\xff]{4}[\n\x12]": (
        "a TFRecord file; parse it with TensorFlow or the `tfrecord` package, " + _SAVE
    ),
    rb"\x93NUMPY": f"a numpy array; make its columns a pyarrow.table, {_SAVE}",
    rb"ARROW1|FEA1": f"an Arrow or Feather file; read it with pyarrow.feather, {_SAVE}",
    rb"ORC[\0-\x1f\x80-\xff]": f"an ORC file; read it with pyarrow.orc, {_SAVE}",
    rb"Obj\x01": f"an Avro file; read it with fastavro, {_SAVE}",
    rb"\x89HDF": f"an HDF5 file; read it with h5py or pandas, {_SAVE}",
    rb"\x80[\x02-\x05]": f"a Python pickle; load it, {_SAVE}",
    rb"SQLite format": "an SQLite database; export the table as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    rb"[\0-\xff]{257}ustar": "a tar archive; unpack it and name the folder",
    rb"PAR1\x15": "Parquet inside a compressed file; unpack it",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    rb'\s*(\[\s*\{\s*"|\{\s*\n\s*")': "one JSON document; write JSON Lines, as `jq -c '.[]'` does",
    rb"\s*\{u?'[^'\n]*':": "Python dicts; write each with json.dumps, one on a line",
}
_JSON_ROW = re.compile(r' *+\[? *+\{ *+"[^"]*+" *+:[^\t]*\}[,\]]? *+\n')
_NUMBER = r"[+-]?[0-9.]++(?:e[+-]?[0-9]++)?"
_TIME_OF_DAY = r"(?![0-9]{1,2}:[0-5][0-9](?::[0-5][0-9])?\s*$)"
_SPARSE_ROWS = {
    "libffm (`label field:id:value ...`)": rf"(?: ++[0-9]++:[0-9]++:{_NUMBER})",
    "libsvm (`label id:value ...`)": rf"(?: ++(?:qid|[0-9]++):{_NUMBER})",
}


def explain_format(path: DataPath) -> DataError | None:
    """For a file that could not be read."""
    head = first_bytes(path, _HEAD_BYTES)
    named = (what for signature, what in _SIGNATURES.items() if re.match(signature, head))
    return next((DataError(f"{path}: cannot be read, as it is {what}") for what in named), None)


def refuse_lookalikes(path: DataPath, first: Block) -> None:
    """Formats that have separators too, and so could be taken for delimited text."""
    if any(map(_JSON_ROW.fullmatch, islice(first.lines(), 3))):
        cause = "it is JSON, but not JSON Lines; write one object on each line, and nothing else"
        raise DataError(f"{path}: cannot be read, as {cause}")
    _refuse_sparse_rows(path, first)


def _refuse_sparse_rows(path: DataPath, first: Block) -> None:
    if b":" not in first.text[:_HEAD_BYTES]:
        return
    lines = [line for line in islice(first.lines(), _SAMPLE_LINES) if " " in line.strip()]
    for name, feature in _SPARSE_ROWS.items():
        row = re.compile(rf"{_NUMBER}(?:,[0-9]++)*+{feature}++\s*+(?:#.*+\s*+)?")
        has_features = any(re.match(rf"\S++ ++{_TIME_OF_DAY}", line) for line in lines)
        if has_features and all(map(row.fullmatch, lines)):
            raise DataError(
                f"{path}: cannot be read, as it is {name}; convert it to CSV or Parquet, with a "
                "column for the label and one for each field's ids"
            )
