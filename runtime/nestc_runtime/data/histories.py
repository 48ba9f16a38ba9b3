"""From an interaction log to leave-one-out history files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.whole_files import whole_folder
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
    counts = np.unique(users, return_counts=True)[1]
    if counts.max() < shortest:
        raise DataError(
            f"no user has {shortest} events, and the most is {counts.max()}; lower --min"
        )
    order, lengths = order[np.repeat(counts >= shortest, counts)], counts[counts >= shortest]
    _, firsts, ids = np.unique(log["item_key"].to_numpy(), return_index=True, return_inverse=True)
    starts = starts_of(lengths)
    names = log["user"].take(order[starts[:-1]])
    later = np.repeat(starts[1:], lengths) - np.arange(len(order)) - 1  # events of the same user

    def histories(held_out: int) -> pa.Table:
        kept = order[(later >= held_out) & (later < held_out + longest)]
        sizes = np.minimum(lengths - held_out, longest)
        lists = {"history": _lists(ids[kept], sizes), "times": _lists(times[kept], sizes)}
        return pa.table({"user": names} | lists)

    tables = {
        "train.parquet": histories(held_out=1),
        "test.parquet": histories(held_out=0),
        "items.parquet": pa.table({"id": np.arange(len(firsts)), "item": log["item"].take(firsts)}),
    }
    _write(folder, tables)
    return Summary(len(lengths), len(firsts), len(order), len(counts) - len(lengths))


def _lists(values: Ints, lengths: Ints) -> pa.Array:
    return pa.LargeListArray.from_arrays(starts_of(lengths), values)


def _write(folder: Path, tables: dict[str, pa.Table]) -> None:
    """No file changes until all are written, and only this command's own are replaced."""
    try:
        for name in tables:
            _refuse_foreign(folder / name)
        with whole_folder(folder) as draft:
            for name, table in tables.items():
                pq.write_table(table.replace_schema_metadata(_MARK), draft / name)
    except OSError as error:
        raise DataError(f"cannot write {folder}: {error.strerror or error}") from error


def _refuse_foreign(path: Path) -> None:
    try:
        is_foreign = path.exists() and pq.read_schema(path).metadata != _MARK
    except pa.ArrowException:
        is_foreign = True
    if is_foreign:
        raise DataError(f"{path} exists, and this command did not write it; choose another folder")
