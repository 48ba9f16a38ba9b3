"""Ranks that share the reading get the batches that each would have read for itself."""

import gzip
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nestc_runtime.data import chunk, delimited, parquet, reader, shared_reader
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shared_reader import SharedFileData
from nestc_runtime.data.shares import Share
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import DataError, NestWarning, NoDataError
from nestc_runtime.spec import Input
from tests.support.data_files import samples_of
from tests.support.ranks import gloo_groups

INPUTS = Input("row", "id"), Input("tags", "ids", 2, hash=9), Input("pair", "floats", 2)
HEADER = "row,tags,pair\n"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(shared_reader, "PART_BYTES", (700, 700))
    monkeypatch.setattr(shared_reader, "_AHEAD_VALUES", 600)
    monkeypatch.setattr(reader, "WINDOW_VALUES", 900)
    monkeypatch.setattr(reader, "SHUFFLE_VALUES", 2000)


def text(rows, gap=" "):
    return "".join(f'{n},"{gap.join([str(n)] * (n % 4))}",{n} 0.5\n' for n in rows)


def table(rows):
    columns = {"row": rows, "tags": [[n] * (n % 4) for n in rows], "pair": [[n, 0.5] for n in rows]}
    return pa.table(columns)


def on_ranks(ranks, source, seed=None, batch=64, **position):
    """Each rank's batches, or its error."""
    join = gloo_groups(ranks)

    def read(rank):
        current_thread().name = f"rank {rank}"
        share, network = Share(batch, rank, ranks, 2), Network(join(rank), timeout=30)
        try:
            data = SharedFileData(source, INPUTS, INPUTS, share, seed, network=network)
            return list(map(samples_of, data.batches(**position)))
        except DataError as error:
            return error
        finally:
            network.all_gather_text("")  # no rank hangs up on one that is still receiving

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(read, range(ranks)))


def alone(ranks, source, seed=None, batch=64, **position):
    readers = (
        FileData(source, INPUTS, INPUTS, Share(batch, n, ranks, 2), seed) for n in range(ranks)
    )
    return [list(map(samples_of, data.batches(**position))) for data in readers]


@pytest.fixture
def folder(write, tmp_path):
    write(HEADER + text(range(400)), "a.csv")
    write("", "b.csv")
    write(gzip.compress(text(range(400, 700)).encode()), "c.csv.gz")
    pq.write_table(table(range(700, 1000)), tmp_path / "d.parquet", row_group_size=70)
    write("".join(json.dumps(row) + "\n" for row in table(range(1000, 1150)).to_pylist()), "e.json")
    write((HEADER + text(range(1150, 1450))).replace("\n", "\r\n").rstrip(), "f.csv")
    write(HEADER + text(range(1450, 1453)), "g.csv")
    return tmp_path


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {}),
        (3, {"seed": 1, "epoch": 1}),
        (2, {"seed": 1, "start": 8}),
        (2, {"start": 99}),
        (3, {"batch": 4, "start": 350}),  # with shares that are empty
    ],
)
def test_the_batches_are_the_same(folder, ranks, options):
    assert on_ranks(ranks, folder, **options) == alone(ranks, folder, **options)


@pytest.mark.parametrize(
    "content", [text(range(500), gap="\n" * 9), text(range(500)).replace("\n", "\r")]
)
def test_text_that_cannot_be_cut_where_it_was(write, tmp_path, content):
    write(HEADER + content, "a.csv")
    write(HEADER + text(range(300)), "b.csv")
    assert on_ranks(3, tmp_path) == alone(3, tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [("x,1,1 1\n", "a.csv:402: column 1 (`row`): `x`"), ("1,1\n", "a.csv:402: expected 3 cells")],
)
def test_every_rank_raises_a_fault_with_its_line(write, line, message):
    path = write(HEADER + text(range(400)) + line + text(range(400)), "a.csv")
    assert all(message in str(error) for error in on_ranks(3, path))


def test_a_warning_has_its_line(write):
    path = write(HEADER + text(range(400)) + "1,2^3,1 1\n" + text(range(400)))
    with pytest.warns(NestWarning, match="data.csv:402: column 2"):
        on_ranks(2, path)


def test_every_rank_refuses_a_wrong_file_or_no_rows(folder, write):
    empty = write(HEADER + "\n\n", "h.csv")
    assert all(isinstance(error, NoDataError) for error in on_ranks(2, empty))
    write("row,tag\n1,2\n", "i.csv")
    assert all("i.csv:1: there is no column `tags`" in str(error) for error in on_ranks(2, folder))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "files"), [("csv", 1), ("csv", 5), ("csv", 40), ("parquet", 5)])
def test_none_of_four_ranks_decodes_more_than_35_percent(write, monkeypatch, tmp_path, form, files):
    rows = 40_000
    monkeypatch.setattr(shared_reader, "PART_BYTES", (1 << 15, 1 << 15))
    monkeypatch.setattr(shared_reader, "_AHEAD_VALUES", 1 << 22)
    monkeypatch.setattr(reader, "WINDOW_VALUES", 1 << 16)
    for file in range(files):
        some = range(file * rows // files, (file + 1) * rows // files)
        if form == "csv":
            write(HEADER + text(some), f"{file}.csv")
        else:
            pq.write_table(table(some), tmp_path / f"{file}.parquet", row_group_size=2000)
    decoded, make_chunk = Counter(), chunk.Chunk

    def counted(cells, rows, *more):
        decoded[current_thread().name] += len(rows)
        return make_chunk(cells, rows, *more)

    monkeypatch.setattr(parquet if form == "parquet" else delimited, "Chunk", counted)
    on_ranks(4, tmp_path, batch=4096)
    assert sum(decoded.values()) == rows and max(decoded.values()) <= 0.35 * rows
