"""From an interaction log to leave-one-out history files."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Lists
from nestc_runtime.errors import DataError

_MARK = {b"writer": b"nestc histories"}


@dataclass(frozen=True)
class Summary:
    users: int
    items: int
    events: int  # of those users, before any list is cut
    users_left_out: int


def write_histories(log: pa.Table, folder: Path, shortest: int, longest: int) -> Summary:
    """Takes what `read_log` gives. Events at one time stay in the log's order."""
    users, times = log["user_key"].to_numpy(), log["time"].to_numpy()
    order = np.lexsort((log["fraction"].to_numpy(), times, users))
    everyone = Lists(order, np.unique(users, return_counts=True)[1])
    rows = everyone.take(np.flatnonzero(everyone.lengths >= shortest))
    if not len(rows.lengths):
        most = everyone.lengths.max()
        raise DataError(f"no user has {shortest} events, and the most is {most}; lower --min")
    _, firsts, ids = np.unique(log["item_key"].to_numpy(), return_index=True, return_inverse=True)
    names = log["user"].take(rows.values[rows.starts[:-1]])

    def histories(kept: Lists) -> pa.Table:
        return pa.table(
            {"user": names, "history": _column(ids, kept), "times": _column(times, kept)}
        )

    tables = {
        "train.parquet": histories(rows.trimmed(0, 1).last(longest)),
        "test.parquet": histories(rows.last(longest)),
        "items.parquet": pa.table({"id": np.arange(len(firsts)), "item": log["item"].take(firsts)}),
    }
    _write(folder, tables)
    left_out = len(everyone.lengths) - len(rows.lengths)
    return Summary(len(rows.lengths), len(firsts), len(rows.values), left_out)


def _column(values: Ints, rows: Lists) -> pa.Array:
    return pa.LargeListArray.from_arrays(rows.starts, values[rows.values])


def _write(folder: Path, tables: dict[str, pa.Table]) -> None:
    """No file changes until all are written, and only this command's own are replaced."""
    try:
        for name in tables:
            _refuse_foreign(folder / name)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            for name, table in tables.items():
                pq.write_table(table.replace_schema_metadata(_MARK), Path(scratch, name))
            for name in tables:
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise DataError(f"cannot write {folder}: {error.strerror or error}") from error


def _refuse_foreign(path: Path) -> None:
    try:
        is_foreign = path.exists() and pq.read_schema(path).metadata != _MARK
    except pa.ArrowException:
        is_foreign = True
    if is_foreign:
        raise DataError(f"{path} exists, and this command did not write it; choose another folder")
