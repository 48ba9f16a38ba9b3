"""From an interaction log to leave-one-out history files."""

from contextlib import ExitStack
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.whole_files import locked, whole_file
from nestc_runtime.data.log import keys_of
from nestc_runtime.data.values import read_each
from nestc_runtime.errors import DataError, reporting_os_errors

_MARK = {b"writer": b"nestc histories"}
_ITEMS, _TRAIN, _TEST = "items.parquet", "train.parquet", "test.parquet"
_RESPELT = r"^-?[0-9](\.[0-9]+)?e\+[0-9]{2}$|^-?[0-9]+\.00+$"


@dataclass(frozen=True)
class Summary:
    users: int
    items: int  # with those that the folder already had
    events: int  # of those users, before any list is cut
    users_left_out: int
    most_seen: int  # the length of the longest `seen`


def write_histories(log: pa.Table, folder: Path, shortest: int, longest: int) -> Summary:
    """Takes what `read_log` gives. Events at one time stay in the log's order."""
    users, times = log["user_key"].to_numpy(), log["time"].to_numpy()
    order = np.lexsort((log["fraction"].to_numpy(), times, users))
    counts = np.unique(users, return_counts=True)[1]
    if (most := int(counts.max())) < shortest:
        raise DataError(f"no user has {shortest} events, and the most is {most}; lower --min")
    order, lengths = order[np.repeat(counts >= shortest, counts)], counts[counts >= shortest]
    starts = starts_of(lengths)
    names = log["user"].take(order[starts[:-1]])
    later = np.repeat(starts[1:], lengths) - np.arange(len(order)) - 1  # events of the same user

    def histories(ids: Ints, held_out: int) -> pa.Table:
        kept = order[(later >= held_out) & (later < held_out + longest)]
        sizes = np.minimum(lengths - held_out, longest)
        lists = {"history": _lists(ids[kept], sizes), "times": _lists(times[kept], sizes)}
        return pa.table({"user": names} | lists)

    with reporting_os_errors(f"cannot write {folder}", DataError):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):  # two commands must not give one id to two items
            for name in (_ITEMS, _TRAIN, _TEST):
                _refuse_foreign(folder / name)
            items, ids = _numbered(log, _earlier_items(folder / _ITEMS))
            test = histories(ids, held_out=0).append_column("seen", _lists(ids[order], lengths))
            _write(folder, {_ITEMS: items, _TRAIN: histories(ids, held_out=1), _TEST: test})
    return Summary(len(lengths), len(items), len(order), len(counts) - len(lengths), most)


def _lists(values: Ints, lengths: Ints) -> pa.Array:
    return pa.LargeListArray.from_arrays(starts_of(lengths), values)


def _earlier_items(path: Path) -> pa.Array:
    """In the order of their ids."""
    if not path.exists():
        return pa.array([], pa.string())
    try:
        table = pq.read_table(path, columns=["id", "item"]).sort_by("id")
        items = table["item"].combine_chunks().cast(pa.string())
        if np.array_equal(table["id"], np.arange(len(table))) and not items.null_count:
            return items
    except pa.ArrowException:
        pass
    raise DataError(f"{path} is damaged, so its ids cannot be kept; choose another folder")


def _numbered(log: pa.Table, earlier: pa.Array) -> tuple[pa.Table, Ints]:
    """The table of items, in which the earlier ones keep their ids, and each event's id."""
    keys, firsts, places = np.unique(log["item_key"], return_index=True, return_inverse=True)
    earlier = _in_digits(earlier, pa.array(keys))
    ids = pc.index_in(keys, keys_of(earlier)).fill_null(-1).to_numpy().astype(np.int64)
    is_new = ids < 0
    ids[is_new] = len(earlier) + np.arange(is_new.sum())
    added = log["item"].take(firsts[is_new]).combine_chunks()
    items = pa.concat_arrays([earlier.cast(added.type), added])
    return pa.table({"id": np.arange(len(items)), "item": items}), ids[places]


def _in_digits(items: pa.Array, log_keys: pa.Array) -> pa.Array:
    """nestc 0.1.0 wrote a Parquet float as 2.0345678901e+10, and a decimal as 5.000."""
    is_number = pc.match_substring_regex(items, _RESPELT)
    numbers = pc.if_else(pc.and_not(is_number, pc.is_in(keys_of(items), log_keys)), items, None)
    digits = read_each(numbers, lambda item: f"{Decimal(item).normalize():f}", pa.string())
    return pc.coalesce(digits, items)


def _write(folder: Path, tables: dict[str, pa.Table]) -> None:
    """No file changes until all are written, and then the first of them changes first."""
    with ExitStack() as drafts:
        for name, table in reversed(tables.items()):
            draft = drafts.enter_context(whole_file(folder / name))
            pq.write_table(table.replace_schema_metadata(_MARK), draft)


def _refuse_foreign(path: Path) -> None:
    try:
        is_foreign = path.exists() and pq.read_schema(path).metadata != _MARK
    except pa.ArrowException:
        is_foreign = True
    if is_foreign:
        raise DataError(f"{path} exists, and this command did not write it; choose another folder")
