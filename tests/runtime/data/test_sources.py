"""Which files a source stands for, and the formats other than plain delimited text."""

import gzip
import io
import json
import os
import struct
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from nestc_runtime.data import blocks, chunk, reader
from nestc_runtime.data.paths import local_files
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import DataError, NestWarning
from nestc_runtime.spec import Input
from tests.support.data_files import keys, read_rows

USER, DAY = Input("user", "id"), Input("day", "id", missing=-1)
TAGS, LABEL = Input("tags", "ids", 3, hash=9), Input("y", "float", missing=0)


def users(source):
    return [user for (user,) in read_rows(source, [USER])]


@pytest.mark.parametrize("source", ["logs", "logs/**/*.csv", "logs/*/*"])
def test_links_and_unfinished_files(write, tmp_path, source):
    write("user\n1\n", "logs/day1/a.csv")
    second = write("user\n2\n", "logs/day2/a.csv")
    for unfinished in ("_temporary/0/a.csv", "day2/_temporary/a.csv", "day2/b.csv._COPYING_"):
        write("user\n9\n", f"logs/{unfinished}")
    (tmp_path / "logs/current").symlink_to("day2")
    (tmp_path / "logs/day1/0.csv").symlink_to(second)
    os.link(second, tmp_path / "logs/day2/copy.csv")
    assert users(tmp_path / source) == [1, 2]


def test_a_link_back_to_the_folder(write, tmp_path):
    write("user\n1\n")
    (tmp_path / "again").symlink_to(".")
    assert users(tmp_path) == [1]


def test_a_hidden_folder_is_read_if_it_is_spelt_out(write, tmp_path):
    write("user\n1\n", "_staging/a.csv")
    assert users(tmp_path / "_staging/*.csv") == users(tmp_path / "_staging") == [1]


def test_files_that_describe_the_data_are_passed_over_with_a_note(write, write_parquet, tmp_path):
    write_parquet({"user": [1]})
    others = [write("about it", name) for name in ("README", "schema.json", "schema.pbtxt")]
    notes = []
    assert local_files(tmp_path, notes.append) == [tmp_path / "data.parquet"]
    assert users(tmp_path) == [1] and all(str(path) in notes[0] for path in others)


@pytest.mark.parametrize("change", ["item,user\n2,1\n", "", None])
def test_a_file_that_changes_between_epochs(write, change):
    path = write("user,item\n1,2\n")
    data, before = FileData(path, [USER], [USER], Share(4)), path.stat()
    assert len(list(data.batches())) == 1
    if change is None:
        path.unlink()
    else:
        os.utime(write(change), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=r"data.csv: the file has changed"):
        next(data.batches(epoch=1))


def test_a_file_that_changes_while_it_is_read(write, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(chunk, "JOINED_BYTES", 200)
    monkeypatch.setattr(reader, "WINDOW_VALUES", 8)
    batches = FileData(write("user\n" + "1\n" * 9000), [USER], [USER], Share(4)).batches()
    next(batches)
    write("user\n1\n")
    with pytest.raises(DataError, match="the file has changed"):
        list(batches)


def test_partitions(write, write_parquet, tmp_path):
    write_parquet({"user": [1, 2]}, "day=1/city=New%20York/part-0.parquet")
    write("user\n3\n", "day=2/city=Oslo/part-0.csv")
    write("user,day\n4,30\n", "day=3/city=Oslo/part-0.csv")
    write("5\n", "day=4/city=Oslo/part-0.csv")
    write('{"user": 6}\n', "day=__HIVE_DEFAULT_PARTITION__/city=Oslo/part-0.json")
    new_york, oslo = keys("New York", "Oslo")
    rows = read_rows(tmp_path, [DAY, USER, Input("city", "id", hash=9)])
    assert [row[:2] for row in rows] == [(1, 1), (1, 2), (2, 3), (30, 4), (4, 5), (-1, 6)]
    assert [row[2] for row in rows] == [new_york] * 2 + [oslo] * 4
    with pytest.raises(DataError, match=r"its folder's name \(`city`\): `New York` is not a"):
        read_rows(tmp_path / "day=1", [USER, Input("city", "id")])


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
@pytest.mark.parametrize("block", [1, 1000])
def test_json_lines(write, monkeypatch, pack, block):
    rows = [
        {"user": 1, "tags": ["New York", "2024-01-01"], "y": True, "other": {"a": [1]}},
        {"user": "2", "other": 5},
        {"user": 2**64 - 1, "tags": [5, 7.0], "y": 0.25},
        {"user": 4.0, "tags": "8 9", "y": None},
    ]
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", block)
    path = write(pack("\n" + "\n\n".join(map(json.dumps, rows))))
    assert read_rows(path, [USER, TAGS, LABEL]) == [
        (1, keys("New York", "2024-01-01"), 1),
        (2, [], 0),
        (-1, [5, 7], 0.25),
        (4, [8, 9], 0),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"user": 2', ":2: not valid JSON"),
        ("[2]", ":2: expected a JSON object"),
        ("{}", r":2: key `user` \(`user`\): the value is missing"),
        ('{"user": "x"}', r":2: key `user` \(`user`\): `x` is not a number"),
        ('{"user": {"id": 2}}', r":2: key `user` \(`user`\): holds an object"),
        ('{"user": "\\ud800"}', r":2: key `user`"),
    ],
)
def test_wrong_json_lines(write, line, message):
    with pytest.raises(DataError, match=f"data.csv{message}"):
        users(write('{"user": 1}\n' + line))


def test_a_key_that_no_row_has(write):
    path = write('{"users": 1}\n')
    with pytest.raises(DataError, match="no column `user`; the nearest is `users`"):
        users(path)
    with pytest.warns(NestWarning, match="`y` is empty in the first rows of every file"):
        assert read_rows(path, [Input("users", "id"), LABEL]) == [(1, 0)]


def test_a_zip_from_macos(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("train.csv", "user\n1\n")
        archive.writestr("__MACOSX/._train.csv", b"\0\5\x16\7")
        archive.writestr(".DS_Store", b"\0")
    assert users(tmp_path / "a.zip") == [1]


def saved(save):
    save(buffer := io.BytesIO(), np.arange(3))
    return buffer.getvalue()


EXAMPLE = b"\n\x11\n\x0f\n\x04user\x12\x07\x1a\x05\n\x03\x01\x02\x03"
TFRECORD = struct.pack("<QI", len(EXAMPLE), 0xA3B1C2D4) + EXAMPLE + b"\x91\x02\x03\x04"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1 0:12:1 1:7:0.5\n0 0:13:1 1:8:1\n", "libffm.*convert it"),
        ("+1 3:0.5 7:1\n-1 2:1\n", "libsvm.*convert it"),
        ("2 qid:1 1:0.5 # a\n", "libsvm.*convert it"),
        (saved(np.savez), "npz.*write_table"),
        (saved(np.save), "numpy array.*write_table"),
        (TFRECORD * 3, "TFRecord.*write_table"),
        (gzip.compress(TFRECORD), "TFRecord"),
        ('[{"user": 1}, {"user": 2}]', "one JSON document"),
        (
            '[\n{"y": 1, "tags": 2, "user": 3},\n{"y": 1, "tags": 2, "user": 3}\n]',
            "write JSON Lines",
        ),
        ('# rows\n{"y": 1, "tags": 2, "user": 3}\n', "not JSON Lines"),
        ("{'user': 1, 'y': 0}\n", "Python dicts"),
    ],
    ids=lambda value: value[:6] if isinstance(value, str) else "",
)
def test_other_formats_are_named(write, content, name):
    with pytest.raises(DataError, match=f"data.csv: .*{name}"):
        read_rows(write(content), [LABEL, TAGS, USER])


def test_a_time_of_day_is_not_libsvm(write):
    assert read_rows(write("1 12:30\n"), [USER, TAGS]) == [(1, keys("12:30"))]


@pytest.mark.parametrize("partition", [None, "day"])
def test_a_delta_table_is_read_as_it_is_now(tmp_path, monkeypatch, partition):
    deltalake = pytest.importorskip("deltalake")
    rows, folder = pa.table({"user": [1, 2, 3], "day": [7, 7, 7]}), tmp_path / "my table"
    deltalake.write_deltalake(folder, rows, partition_by=partition)
    deltalake.DeltaTable(folder).delete("user = 2")
    for source in (tmp_path, folder, folder / "**/*.parquet"):
        assert read_rows(source, [USER, DAY]) == [(1, 7), (3, 7)]
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DataError, match=r"a Delta table needs .*nestc\[delta\]"):
        users(folder)


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_table_formats_are_refused(write, write_parquet, tmp_path, marker, name):
    write("{}", marker)
    file = write_parquet({"user": [1]}, "data/a.parquet")
    for source in (tmp_path, tmp_path / "data", tmp_path / "data/*.parquet"):
        with pytest.raises(DataError, match=f"{name} table.*export"):
            users(source)
    assert users(file) == [1]
