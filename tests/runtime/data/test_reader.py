import itertools
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nestc_runtime.data import blocks, chunk, reader
from nestc_runtime.data.files import find_files
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows, samples_of

INPUTS = Input("row", "id"), Input("tags", "ids", 2)
ROWS = [(row, [row] * (row % 3)) for row in range(53)]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(chunk, "JOINED_BYTES", 200)
    monkeypatch.setattr(reader, "WINDOW_VALUES", 40)
    monkeypatch.setattr(reader, "SHUFFLE_VALUES", 80)


def as_text(rows):
    return "row,tags\n" + "".join(f"{row},{' '.join(map(str, tags))}\n" for row, tags in rows)


@pytest.fixture
def folder(write, tmp_path):
    write(as_text(ROWS[:20]), "part-1.csv")
    write("", "part-2.csv")
    write(as_text([]), "part-3.csv")
    pq.write_table(
        pa.table(list(zip(*ROWS[20:33], strict=True)), ["row", "tags"]), tmp_path / "part-9.parquet"
    )
    write(as_text(ROWS[33:]), "part-10/more.csv")
    write("done", "_SUCCESS")
    write(b"\0", ".part-1.csv.crc")
    return tmp_path


def shares(source, ranks=1, group=1, seed=None, **position):
    """For each step, each rank's samples."""
    readers = [
        FileData(source, INPUTS, INPUTS, Share(6, rank, ranks, group), seed)
        for rank in range(ranks)
    ]
    steps = zip(*(data.batches(**position) for data in readers), strict=True)
    return [list(map(samples_of, step)) for step in steps]


def global_batches(*arguments, **options):
    return [[row for share in step for row in share] for step in shares(*arguments, **options)]


@pytest.mark.parametrize("ranks", [1, 2, 4, 7])
def test_global_batches_are_consecutive_rows_on_any_number_of_ranks(folder, ranks):
    assert global_batches(folder, ranks) == [ROWS[row : row + 6] for row in range(0, 53, 6)]


@pytest.mark.parametrize(
    ("ranks", "group", "full", "last"),
    [(4, 1, [2, 1, 2, 1], [2, 1, 1, 1]), (2, 2, [4, 2], [4, 1]), (3, 4, [4, 2, 0], [4, 1, 0])],
)
def test_shares_are_even_and_split_no_group(folder, ranks, group, full, last):
    sizes = [list(map(len, step)) for step in shares(folder, ranks, group)]
    assert sizes == [full] * 8 + [last]


def test_a_shuffle_depends_on_the_seed_and_epoch_alone(folder):
    batches = global_batches(folder, seed=1)
    rows = [row for batch in batches for row in batch]
    assert sorted(rows) == ROWS
    assert sum(b[0] == a[0] + 1 for a, b in itertools.pairwise(rows)) < 10
    assert list(map(len, batches)) == [6] * 8 + [5]
    assert global_batches(folder, 3, seed=1) == batches
    assert global_batches(folder, seed=2) != batches
    assert global_batches(folder, seed=1, epoch=1) != batches


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("start", [1, 4, 5, 8, 9, 20])
def test_starting_at_a_batch(folder, seed, start):
    assert shares(folder, 2, seed=seed, start=start) == shares(folder, 2, seed=seed)[start:]


def test_every_file_is_checked_before_the_first_batch(folder, write):
    write("row,tag\n1,2\n", "part-11.csv")
    with pytest.raises(DataError, match=r"part-11.csv:1: there is no column `tags`"):
        FileData(folder, INPUTS, INPUTS, Share(6))


def test_a_wrong_cell_among_many_small_files_is_located(folder, write):
    write("row,tags\n1,2\n", "part-11.csv")
    write("tags,row\n\n1,2\n1,x\n", "part-12.csv")
    with pytest.raises(DataError, match=r"part-12.csv:4: column 2 \(`row`\)"):
        global_batches(folder, 2, seed=1)


def test_a_rank_converts_only_its_own_rows(write):
    path = write("row,tags\n1,1\nx,2\n")
    first, second = (FileData(path, INPUTS, INPUTS, Share(2, rank, 2)) for rank in range(2))
    assert list(map(samples_of, first.batches())) == [[(1, [1])]]
    with pytest.raises(DataError, match=r"data.csv:3"):
        list(second.batches())


@pytest.mark.parametrize("seed", [None, 1])
def test_memory_does_not_grow_with_the_file(write, monkeypatch, seed):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 1 << 14)
    monkeypatch.setattr(reader, "WINDOW_VALUES", 1 << 13)
    monkeypatch.setattr(reader, "SHUFFLE_VALUES", 1 << 13)

    def peak(rows):
        data = FileData(
            write("row,tags\n" + "12345,1 2\n" * rows), INPUTS, INPUTS, Share(512), seed
        )
        tracemalloc.start()
        try:
            arrow = max(pa.total_allocated_bytes() for _ in data.batches())
            return arrow + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(10_000)
    assert peak(100_000) < 1.5 * small


def test_estimated_steps(write, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 1 << 18)
    data = FileData(write("row,tags\n" + "12345,1 2\n" * 100_000), INPUTS, INPUTS, Share(1000))
    assert 90 <= data.estimated_steps() <= 110


def test_several_sources_come_in_their_order_and_each_file_once(folder):
    sources = [folder / "part-10", str(folder / "part-1.csv"), folder]
    assert read_rows(sources, INPUTS) == ROWS[33:] + ROWS[:33]


def test_a_glob(folder):
    assert read_rows(folder / "**" / "*.csv", INPUTS) == ROWS[:20] + ROWS[33:]


def test_a_name_that_looks_like_a_glob(write):
    assert find_files(write("", "day[1].csv"))[0].name == "day[1].csv"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("part-1.cvs", r"no such file or folder; did you mean .*part-1.csv\?"),
        ("nowhere/part-1.csv", "no such file or folder$"),
        ("*.tsv", "no data files"),
        ("pipe", "not a regular file"),
    ],
)
def test_a_wrong_path(folder, name, message):
    os.mkfifo(folder / "pipe")
    with pytest.raises(DataError, match=message):
        find_files(folder / name)
