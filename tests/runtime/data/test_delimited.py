import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nestc_runtime.data import blocks
from nestc_runtime.data.columns import read_column
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows

INPUTS = (Input("user", "id"), Input("tags", "ids", 3), Input("click", "float"))
CLEAN = "user,tags,click\n1,4 5,1\n2,,0\n3,6,0.5\n"
BODY = CLEAN.partition("\n")[2]
ROWS = [(1, [4, 5], 1.0), (2, [], 0.0), (3, [6], 0.5)]


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


ORDINARY = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";").replace("4 5", "4,5").replace("0.5", "0,5"),
    "pipes": CLEAN.replace(",", "|"),
    "hive": CLEAN.replace(",", "\x01"),
    "spaces": "user tags click\n1 4|5 1\n2  0\n3 6 0.5\n",
    "aligned": ' user   tags  click\n    1  "4 5"      1\n    2     []      0\n    3      6    0.5',
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    **{code: CLEAN.encode(code) for code in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "latin-1": CLEAN.replace("\n", ",café\n").encode("latin-1"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "bare separators": CLEAN + ",,\n , ,\n",
    "title": "Clicks by user, 2024\n\n" + CLEAN,
    "padded title": "user,,\nrows,3,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "numpy header": "# " + CLEAN,
    "header case": " User , TAGS,Click \n" + BODY,
    "trailing cells": CLEAN.replace("\n", ",,\n"),
    "some trailing cells": CLEAN.replace(",0\n", ",0,,\n"),
    "trailing cells in the header": CLEAN.replace("click", "click,,"),
    "trimmed rows": "user,click,tags,note\n1,1,4 5,a\n2,0\n3,0.5,6\n",
    "other order and an index": ",click,tags,user\n0,1,4 5,1\n1,0,,2\n2,0.5,6,3\n",
    "quotes": '"user","tags","click"\n"1","4,5","1"\n"2","","0"\n"3","[6]","0.5"\n',
    "space before quotes": 'user, tags, click\n1, "[4, 5]" , 1\n2, , 0\n3, 6, 0.5\n',
    "cell of two lines": CLEAN.replace("4 5", '"[4\n 5]"'),
    "inch mark": 'user,tags,click,size\n1,4 5,1,5"\n2,,0,6"\n3,6,0.5,7"\n',
    "joined with cat": CLEAN.replace("\n2", "\n\ufeffuser,tags,click\n2"),
    "no header": BODY,
    "no header, tabs": BODY.replace(",", "\t").replace("4 5", "4,5"),
    "no header, a title": "Clicks\n" + BODY,
    "no header, trailing cells": BODY.replace("\n", ",\n"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped(data=CLEAN),
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("zstd", "lz4")},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_as_the_clean_one(write, name):
    assert read_rows(write(ORDINARY[name]), INPUTS) == ROWS


BROKEN = {
    "short row": (CLEAN + "4,1\n", r"data.csv:5: expected 3 cells, found 2"),
    "long row": (CLEAN + "4,5,6,1\n", r"data.csv:5: expected 3 cells, found 4.*quotes"),
    "word": (CLEAN + "\n\n4,5,yes\n", r"data.csv:7: column 3 \(`click`\): `yes` is not a number"),
    "total": (CLEAN + "Total,,1.5\n", r"data.csv:5: column 1 \(`user`\): `Total` is not a number"),
    "empty cell": (CLEAN + "4,5,\n", r"data.csv:5: column 3 \(`click`\): .*`missing = VALUE`"),
    "after two lines": (CLEAN + '4,"5\n6",1\n4,7 x,1\n', r"data.csv:7: column 2 \(`tags`\): `x`"),
    "open quote": (CLEAN + '4,"5,1\n5,6,1\n', r"data.csv:5: a quote opens"),
    "open quote at the end": (CLEAN + '4,5,"1', r"data.csv:5: a quote opens"),
    "stray quotes": (CLEAN + '4,"5,1\n5,6",1\n', r"data.csv:5: a quote opens"),
    "quote closed by another": (CLEAN + '4,"5\n5,"6",1\n', r"data.csv:5: a quote opens"),
    "misspelt": (CLEAN.replace("click", "clicked"), r":1: .*no column `click`.*is `clicked`"),
    "absent": (CLEAN.replace("click", "y"), r"no column `click`.*are `user`, `tags`, `y`"),
    "all misspelt": ("users,tag,clicks\n" + BODY, r":1: .*no column `user`.*is `users`"),
    "twice": ("user,tags,click,USER\n1,2,0,3\n", r":1: columns 1 and 4 are each named `user`"),
    "data above": (BODY + CLEAN, r"data.csv:1: data above the header on line 4"),
    "too wide": (BODY.replace("\n", ",9\n"), r":1: found 4 columns and no header.* 3 inputs"),
    "too narrow": ("1,0\n2,1\n", r":1: found 2 columns and no header.* 3 inputs"),
    "thousands": ("user;tags;click\n1;2;7\n3;4;1.250\n", r":3: column 3 .*`1.250` is ambiguous"),
    "thousands beside": ("user;tags;click;ms\n1;2;1.234;1.234,5\n", r":2: .*`1.234` is ambiguous"),
    "empty": ("", r"data.csv: there are no rows"),
    "only a header": ("user,tags,click\n\n", r"data.csv: there are no rows"),
    "binary": (CLEAN + "\0\0\0", r"data.csv:5: binary data"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], r"data.csv: cannot be read"),
    "cut zstd": (ORDINARY["zstd"][:-4], r"data.csv: cannot be read"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], r"data.csv: cannot be read"),
    "archive": (zipped(a=CLEAN, b=CLEAN), r"an archive of 2 files"),
    "workbook": (zipped(**{"xl/workbook.xml": ""}), r"Excel workbook"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place(write, name):
    content, message = BROKEN[name]
    with pytest.raises(DataError, match=message):
        read_rows(write(content), INPUTS)


def test_without_a_header_the_needed_inputs_are_picked_from_the_declared(write):
    assert read_rows(write(BODY), INPUTS, INPUTS[::2]) == [(1, 1.0), (2, 0.0), (3, 0.5)]


@pytest.mark.parametrize("cells", [("1.125", "2.250"), ("1.125", "7"), ("1.250", "7", "0.5")])
def test_three_decimals_are_decimals(write, cells):
    path = write("user;click\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert read_rows(path, INPUTS[2:]) == [(float(cell),) for cell in cells]


def test_one_column_of_lists(write):
    path = write('tags\n1,2\n""\n\n3 4|5\n')
    assert read_rows(path, INPUTS[1:2]) == [([1, 2],), ([],), ([3, 4, 5],)]


def test_inputs_that_differ_only_in_case(write):
    assert read_rows(write("A,a\n1,2\n"), [Input("a", "id"), Input("A", "id")]) == [(2, 1)]


def test_text_hashes_alike_in_every_encoding(write):
    text, city = "city,x\nOslo,1\nKöln €,1\n", [Input("city", "id", hash=9)]
    first, *others = (read_rows(write(text.encode(c)), city) for c in ("utf-8", "cp1252", "utf-16"))
    assert others == [first, first]


def test_lines_are_counted_across_blocks(write, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 40)
    text = "Title\n" + CLEAN + ('7,"1\n2\n3",1\n\n' + BODY * 2) * 20
    assert read_rows(write(text), INPUTS) == ROWS + ([(7, [1, 2, 3], 1.0)] + ROWS * 2) * 20
    with pytest.raises(DataError, match=r"data.csv:206: column 1"):
        read_rows(write(text + "x,1,1\n"), INPUTS)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.text('a5.0 ,;"é\t', max_size=5), st.floats(-1e9, 1e9)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["%r", "%.2f", "%.0f", "%.6f"]),
    st.sampled_from(["", "\n"]),  # a blank line sends the block to the csv module
)
def test_whatever_the_csv_module_writes_is_read_back(write, rows, separator, form, blank):
    inputs = Input("text", "id", hash=9), Input("number", "float")
    rows = [(text, form % number) for text, number in rows]
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("text", "number"), *rows])
    keys = read_column(pa.array([text for text, _ in rows]), inputs[0]).to_pylist()
    numbers = pa.array([float(number) for _, number in rows], pa.float32()).to_pylist()
    expected = list(zip(keys, numbers, strict=True))
    assert read_rows(write(file.getvalue().replace("\n", "\n" + blank, 1)), inputs) == expected


def test_criteo_as_it_is(public_data):
    counts = [Input(f"i{n}", "float", missing=0) for n in range(13)]
    fields = [Input(f"c{n}", "id", hash=1000) for n in range(26)]
    path = public_data / "criteo" / "terabyte-1000.tsv.gz"
    rows = read_rows(path, [Input("label", "float"), *counts, *fields])
    lines = [line.split("\t") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    assert [row[:14] for row in rows] == [tuple(float(c or 0) for c in x[:14]) for x in lines]
    assert len({row[14] for row in rows}) == len({line[14] for line in lines})


def test_kuairand_videos(public_data):
    path = public_data / "kuairand" / "videos.csv"
    inputs = Input("music_id", "id"), Input("music_type", "id", missing=0), Input("tag", "ids", 9)
    with path.open() as file:
        expected = [
            (int(row["music_id"]), int(float(row["music_type"] or 0)), row["tag"])
            for row in csv.DictReader(file)
        ]
    rows = read_rows(path, inputs)
    assert [(*row[:2], ",".join(map(str, row[2]))) for row in rows] == expected
