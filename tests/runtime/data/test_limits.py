"""Input past a limit is refused under a cap on memory and time, and what is dropped is not held."""

import functools
import gzip
import json
import multiprocessing
import re
import resource
import sys
import tracemalloc

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nestc_runtime.data import limits, opening
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows

INPUTS = Input("user", "id"), Input("tags", "ids", 5)
HEADER = b"user,tags\n1,2\n"
JSON = b'{"user": 1, "tags": [2]}\n'
MEGABYTES, SECONDS = 100, 2
POOLS = []  # a pool must outlive its buffers


def refusal_under_caps(path):
    """In a child process, which the system stops if it takes more."""

    def child(pipe):
        room = psutil.Process().memory_info().vms + MEGABYTES * 10**6
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        try:
            read_rows(path, INPUTS)
        except DataError as error:
            pipe.send(str(error))

    context = multiprocessing.get_context("fork")
    own, theirs = context.Pipe()
    process = context.Process(target=child, args=[theirs], daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and own.poll()
    return own.recv()


@pytest.fixture(autouse=True)
def kernels_are_loaded(write, write_parquet):
    read_rows([write(HEADER), write_parquet({"user": [1], "tags": [[2]]})], INPUTS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize(
    ("start", "repeated", "message"),
    [
        (b"", b"\0", ":1: binary data"),
        (HEADER, b"\0", ":3: binary data"),
        (b"", b"a", ":1: this line is longer than the limit of 16,777,216 bytes"),
        (HEADER, b"1 ", ":3: this line is longer than the limit"),
        (JSON, b"[", ":2: this line is longer than the limit"),
        (b"", b"\n", "the blank lines up to here are past the limit"),
        (HEADER, b",\n", "the blank lines up to here are past the limit"),
        (HEADER + b'1,"', b"2\n", ":3: a quote opens .* within the limit"),
        (HEADER + b'1,"', b"2" * 999 + b"\n", ":3: a quote opens .* within the limit"),
        (b"", b"a," * 500_000 + b"\n", ":1: more columns than the limit of 65,536"),
        (HEADER, b"1," * 500_000 + b"\n", ":3: more columns than the limit"),
        (b"", b'{"a":' + b"[" * 499_996 + b"]" * 499_996 + b"}\n", ":1: JSON is nested deeper"),
    ],
    ids=range(12),
)
def test_three_gigabytes_of_gzip(write, start, repeated, message):
    megabyte = gzip.compress(repeated * max(10**6 // len(repeated), 1))
    refusal = refusal_under_caps(write(gzip.compress(start) + megabyte * 3000))
    assert refusal.count("data.csv") == 1 and re.search(message, refusal)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_parquet_cells_past_the_limits(write_parquet):
    items = np.zeros(limits.CELL_VALUES + 1, np.int8)
    long_list = write_parquet(
        {"user": [1], "tags": pa.ListArray.from_arrays([0, len(items)], items)}
    )
    assert "`tags` are past the limit of 4,194,304 values" in refusal_under_caps(long_list)
    long_text = write_parquet({"user": [1], "tags": ["1" * (limits.CELL_BYTES + 1)]})
    assert "`tags` are past the limit of 16,777,216 bytes" in refusal_under_caps(long_text)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_parquet_and_json_that_are_too_deep_or_too_wide(write, write_parquet, monkeypatch):
    nested = functools.reduce(lambda inner, _: pa.struct({"a": inner}), range(200), pa.int64())
    deep = pa.table({"user": [1], "tags": pa.nulls(1, nested)})
    pq.write_table(deep, path := write(""), store_schema=False)
    assert "too deeply nested" in refusal_under_caps(path)
    keys = json.dumps(dict.fromkeys(range(limits.COLUMNS + 1), 1))
    assert ":2: expected a JSON object, with keys up to" in refusal_under_caps(
        write(JSON + keys.encode())
    )
    monkeypatch.setattr(limits, "COLUMNS", 2)
    wide = write_parquet({"user": [1], "tags": [2], "more": [3]})
    assert "more columns than the limit of 2" in refusal_under_caps(wide)


@pytest.mark.parametrize("separator", [" ", ","])
def test_a_list_may_have_more_items_than_a_row_has_columns(write, separator):
    items = separator.join(["7"] * (limits.COLUMNS + 1))
    cell = f'"{items}"' if separator == "," else items
    assert read_rows(write(f"1,{cell}\n\n2,3\n"), INPUTS) == [(1, [7] * 5), (2, [3])]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("form", ["text", "parquet"])
def test_what_max_drops_is_not_held(write, tmp_path, form, seed):
    def peak(rows):
        if form == "text":
            path = write("user,tags\n" + ("1," + "1234567 " * 2000 + "\n") * rows)
        else:
            tags = pa.ListArray.from_arrays(np.arange(rows + 1) * 2000, np.ones(rows * 2000, int))
            pq.write_table(pa.table({"user": [1] * rows, "tags": tags}), path := tmp_path / "a")
        before, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
        POOLS.append(pool)
        pa.set_memory_pool(pool)
        tracemalloc.start()
        try:
            batches = FileData(path, INPUTS, INPUTS, Share(64), seed).batches()
            assert sum(len(batch["user"]) for batch in batches) == rows
            return pool.max_memory() + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            pa.set_memory_pool(before)

    assert peak(1500) < 1.3 * peak(600)


@pytest.mark.parametrize("header", ["", "user,tags\n"])
def test_files_that_start_alike_share_one_search_for_their_layout(
    write, tmp_path, monkeypatch, header
):
    for number in range(20):
        write(f"{header}{number},2 3\n", f"many/{number}.csv")
    searches, find_layout = [], opening.find_layout
    monkeypatch.setattr(opening, "find_layout", lambda *a: searches.append(1) or find_layout(*a))
    assert read_rows(tmp_path / "many", INPUTS) == [(number, [2, 3]) for number in range(20)]
    assert len(searches) == 1
