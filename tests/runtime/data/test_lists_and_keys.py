"""Cells are read as their writers meant them, refused, or read as ever with a warning."""

import uuid
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import DataError, NestWarning
from nestc_runtime.spec import Input
from tests.support.data_files import keys, read_rows

ID, KEY, FLOAT = Input("x", "id"), Input("x", "id", hash=9), Input("x", "float")
IDS, KEYS = Input("x", "ids", 3), Input("x", "ids", 9, hash=9)
FLOATS = Input("x", "floats", 2)
UUID = uuid.UUID("9f1c2f3e-8a4b-4c5d-9e6f-0a1b2c3d4e5f")


@pytest.fixture
def with_cell(write):
    def with_cell(cell):
        return write('row,x\n1,"' + cell.replace('"', '""') + '"\n')

    return with_cell


@pytest.fixture
def read(with_cell):
    return lambda declared, cell: read_rows(with_cell(cell), [declared])[0][0]


PRINTED_5_AND_7 = [
    "[np.int64(5), np.int64(7)]",
    "[np.float32(5.0), np.float64(7.0)]",
    "[np.str_('5'), np.str_('7')]",
    "[5. 7.]",
    "[5.e+00 7.e+00]",
    "[5L, 7L]",
    "tensor([5, 7])",
    "tensor([5., 7.], device='cuda:0')",
    "[tensor(5), tensor(7, dtype=torch.int32)]",
    "array([ 5,\n        7], dtype=int32)",
    "[Decimal('5'), Decimal('7')]",
    "WrappedArray(5, 7)",
    "c(5, 7)",
    "dict_keys([5, 7])",
    "['5' '7']",
]


@pytest.mark.parametrize("cell", PRINTED_5_AND_7)
def test_printed_lists(read, cell):
    assert (
        read(KEYS, cell)
        == read(IDS, cell)
        == read(FLOATS, cell.replace("L,", ",").replace("L]", "]"))
        == [5, 7]
    )


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("['New York', 'San Jose']", ["New York", "San Jose"]),
        ('["New York","a,b|c"]', ["New York", "a,b|c"]),
        ("['New York' 'San Jose']", ["New York", "San Jose"]),
        ('{"New York",Boston}', ["New York", "Boston"]),
        ("""["Children's", 'say "a b"', u'it\\'s']""", ["Children's", 'say "a b"', "it's"]),
        ('["K\\u00f6ln", "a;b"]', ["Köln", "a;b"]),
        ("('New York',)", ["New York"]),
        ("['a', '']", ["a", ""]),
        ("Children's|Drama", ["Children's", "Drama"]),
        ("wait ... what", ["wait", "...", "what"]),
        ("Up(2009) 12:30:15.5", ["Up(2009)", "12:30:15.5"]),
        ("set()", []),
        ("[3L, XL, 4.]", ["3L", "XL", "4."]),
        ("[[REC], f(x)]", ["[REC]", "f(x)"]),
    ],
)
def test_items_of_text(read, cell, items):
    assert read(KEYS, cell) == keys(*items)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[0 1 2 ... 1498 1499]", "cut short"),
        ("tensor([0, 1, ..., 1499])", "cut short"),
        ("array([0, ..., 1499], shape=(1500,))", "cut short"),
        ("['a', 'b', ...]", "cut short"),
        ("[1, 2, 3, 1...", "cut short"),
        ("[1, 2, 3", "cut short"),
        ("[[5, 7], [8]]", "holds lists or pairs"),
        ("{'a': 0.5}", "holds lists or pairs"),
        ("[1.23456789e+09 5.00000000e+00]", "lost its last digits"),
        ("['a b',, 'c']", "gap"),
    ],
)
def test_lists_that_cannot_be_read(read, cell, cause):
    with pytest.raises(DataError, match=rf"data.csv:2: column 2 \(`x`\): .*{cause}"):
        read(KEYS, cell)


@pytest.mark.parametrize(
    ("cell", "separator", "items", "without"),
    [
        ("17^57", "^", ["17", "57"], 1),
        ("11;12;13", ";", ["11", "12", "13"], 1),
        ("[11; 12;]", ";", ["11", "12"], 2),
        ("11#12", "#", ["11", "12"], 1),
        ("a\x1db", "\x1d", ["a", "b"], 1),
        ("a\x02b", "\x02", ["a", "b"], 1),
        ("Science Fiction|Drama", "|", ["Science Fiction", "Drama"], 3),
        ("(500) Days|Up (2009)", "|", ["(500) Days", "Up (2009)"], 4),
        ("[New York, San Jose]", ",", ["New York", "San Jose"], 4),
        ("a, b c::d", "::", ["a, b c", "d"], 3),
    ],
)
def test_a_separator_of_the_input_s_own(read, cell, separator, items, without):
    assert read(replace(KEYS, separator=separator), cell) == keys(*items)
    with pytest.warns(NestWarning, match=r"data.csv:2: column 2 \(`x`\): .*`separator = "):
        assert len(read(KEYS, cell)) == without


def test_a_separator_with_numbers_and_quotes(read):
    assert read(replace(FLOATS, separator=";"), "0,5;1.250,75") == [0.5, 1250.75]
    assert read(replace(KEYS, separator=","), "['a, b', 'c']") == keys("a, b", "c")
    assert read(replace(KEYS, separator=" "), "a,b  c|d") == keys("a,b", "c|d")
    assert read(replace(IDS, separator="^"), "") == []
    with pytest.raises(DataError, match="gap"):
        read(replace(IDS, separator="^"), "1^^2")
    with pytest.raises(DataError, match=r'`separator = "\^"`'):
        read(IDS, "17^57")


@pytest.mark.parametrize("declared", [IDS, replace(KEYS, size=3)])
def test_padding_is_dropped_before_max_applies(write, write_parquet, declared):
    lists = [[5, 7, 0, 0, 0], [0, 0], [], [1, 0, 2, 3, 4]]
    text = write("x\n" + "".join(f'"{each}"\n' for each in lists))
    for path in (text, write_parquet({"x": lists})):
        assert read_rows(path, [replace(declared, padding=0)]) == [
            ([5, 7],),
            ([],),
            ([],),
            ([2, 3, 4],),
        ]


@pytest.mark.parametrize(
    ("declared", "cell", "cause"),
    [
        (KEY, "9.78031E+12", "has lost its last digits"),
        (KEY, "9,78031E+12", "has lost its last digits"),
        (KEY, "1e+15", "has lost its last digits"),
        (KEYS, "5 9.78031e+12", "has lost its last digits"),
        (KEYS, "12:0.5|13:0.25", "looks like `id:weight`"),
        (replace(KEYS, separator="^"), "a:0.5^b:1.0", "looks like `id:weight`"),
        (replace(FLOAT, positive=(">50K",)), ">50K.", "nearly one of the `positive`"),
    ],
)
def test_a_doubtful_cell_is_warned_of_once(write, declared, cell, cause):
    path = write("row\tx\n1\t5\n" + f"2\t{cell}\n" * 3)
    with pytest.warns(NestWarning, match=rf"data.csv:3: column 2 \(`x`\): .*{cause}") as seen:
        data = FileData(path, [declared], [declared], Share(2))
        assert len([*data.batches(), *data.batches()]) == 4
    assert len(seen) == 1


@pytest.mark.parametrize("cell", ["12345e12", "2.0345678901e+10", "1.5e+03", "a+12", "1.2.3.4"])
def test_ids_that_only_look_rounded(read, cell):
    assert [read(KEY, cell)] == keys(cell)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *((cell, 1250.75) for cell in ("1,250.75", "1.250,75", "1 250,75", "1\u202f250,75")),
        ("-1'250.75", -1250.75),
        *((cell, 1_250_000) for cell in ("1,250,000", "1.250.000", "12,50,000")),
    ],
)
def test_thousands(read, cell, value):
    assert read(FLOAT, cell) == value


@pytest.mark.parametrize("cell", ["1,25.75", "1,250,75", "1.250.75", "1,250.000,5"])
def test_marks_that_group_nothing(read, cell):
    with pytest.raises(DataError, match="not a number"):
        read(FLOAT, cell)


@pytest.mark.parametrize(("before", "between"), [(0, 0), (300, 0), (0, 60_000)])
def test_a_point_is_no_decimal_in_a_column_where_it_marks_thousands(write, before, between):
    rows = "1;7\n" * before + "1;1.250,75\n" + "1;12345678\n" * between + "1;1.234\n"
    with pytest.raises(DataError, match=rf":{before + between + 3}: .*`1.234` is ambiguous"):
        read_rows(write("row;x\n" + rows), [FLOAT])


def test_positive_texts(write, write_parquet):
    label = replace(FLOAT, positive=("yes", ">50K", "4"), missing=0.5)
    path = write("row,x\n1,yes\n2,no\n3, >50K\n4,1\n5,\n")
    assert read_rows(path, [label]) == [(1,), (0,), (1,), (0,), (0.5,)]
    assert read_rows(write_parquet({"x": [4.0, 1.0, None]}), [label]) == [(1,), (0,), (0.5,)]
    with pytest.raises(DataError, match=r"`yes` is not a number.*`positive = "):
        read_rows(path, [FLOAT])


@pytest.mark.parametrize("declared", [ID, KEY])
@pytest.mark.parametrize("kind", [pa.decimal128(38, 10), pa.decimal128(10, 3), pa.decimal128(5)])
def test_whole_decimals(write_parquet, declared, kind):
    column = pa.array(map(Decimal, (5, 0, -500)), kind)
    assert read_rows(write_parquet({"x": column}), [declared]) == [(5,), (0,), (-500,)]


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_a_uuid_has_the_key_of_its_text(write_parquet, kind):
    column = pa.array([UUID.bytes, None], pa.binary(16)).cast(kind)
    assert read_rows(write_parquet({"x": column}), [KEY]) == list(zip(keys(str(UUID), "")))


def test_text_of_16_bytes_stays_text(write_parquet):
    column = pa.array([b"0123456789abcdef"], pa.binary(16))
    assert read_rows(write_parquet({"x": column}), [KEY]) == list(zip(keys("0123456789abcdef")))


@pytest.mark.parametrize("declared", [KEY, KEYS, FLOATS])
def test_a_map_is_refused_with_its_place(write_parquet, declared):
    column = pa.array([[(12, 0.5)]], pa.map_(pa.int64(), pa.float32()))
    with pytest.raises(DataError, match=r"data.parquet: row 1, column 1 \(`x`\): .*map<int64"):
        read_rows(write_parquet({"x": column}), [declared])


def read_for_the_first_release(path, declared):
    data = FileData(path, [declared], [declared], Share(4))
    data.warn_of_changed_keys()
    return list(data.batches())


@pytest.mark.parametrize(
    ("declared", "cells"),
    [
        (KEYS, "\"['New York']\""),
        (KEYS, "[5. 7.]"),
        (KEY, '"say \\"hi\\""'),
        (KEY, pa.array([Decimal(5)], pa.decimal128(9, 3))),
        (KEYS, pa.array([[Decimal(5)]], pa.list_(pa.decimal128(9, 3)))),
        (KEY, pa.array([uuid.UUID(int=1).bytes], pa.binary(16))),
    ],
)
def test_a_corrected_key_is_warned_of_under_an_old_checkpoint(
    write, write_parquet, declared, cells
):
    path = write(f"row,x\n1,{cells}\n") if isinstance(cells, str) else write_parquet({"x": cells})
    read_rows(path, [declared])
    with pytest.warns(NestWarning, match=r"\(`x`\): .* another key than in nestc 0.1.0"):
        read_for_the_first_release(path, declared)


def test_keys_that_are_as_before_are_not_warned_of(write, write_parquet):
    path = write('row,x\n1,"[\'a\', \'b\']"\n2,it\'s\n3,\n4,5|7\n5,"a""b"\n')
    assert read_for_the_first_release(path, KEYS) and read_for_the_first_release(path, KEY)
    decimals = pa.array([Decimal(5), Decimal("1.5")], pa.decimal128(9, 1))
    assert read_for_the_first_release(write_parquet({"x": decimals}), KEY)
