"""Which cells of a text file an input reads."""

from dataclasses import replace

import pytest

from nestc_runtime.errors import DataError, NestWarning
from nestc_runtime.spec import Input
from tests.support.data_files import keys, read_rows

USER, ITEM, LABEL = Input("user_id", "id"), Input("item", "id", hash=9), Input("y", "float")
INPUTS = USER, ITEM, LABEL


def numbered(*numbers):
    return [replace(each, column=number) for each, number in zip(INPUTS, numbers, strict=True)]


@pytest.mark.parametrize(
    "name", ["user_id:token", "item_id/list", "user-item_affinity_0", "用户ID"]
)
def test_a_column_by_name(write, write_parquet, name):
    for path in (write(f"y\t{name}\n1\t5\n"), write_parquet({"y": [1], name: [5]})):
        assert read_rows(path, [replace(USER, column=name), LABEL]) == [(5, 1)]
        with pytest.raises(DataError, match=rf"no column `user_id`.*(`{name}`.*`column = )"):
            read_rows(path, [USER, LABEL])


def test_a_header_that_names_no_input(write):
    path = write("user_id:token\titem:token\ty:float\n1\t2\t1\n")
    with pytest.raises(DataError, match='`column = "user_id:token"`'):
        read_rows(path, INPUTS)
    hashed = [replace(each, kind="id", hash=9) for each in INPUTS]
    with pytest.warns(NestWarning, match="data.csv:1: this line looks like a header"):
        assert len(read_rows(path, hashed)) == 2
    assert len(read_rows(path, hashed, header=False)) == 2


@pytest.mark.parametrize("name", ["User Id", "userId", "USER-ID", "user.id"])
def test_other_spellings_of_a_name(write, write_parquet, name):
    assert read_rows(write(f"{name},z\n5,1\n"), [USER]) == [(5,)]
    assert read_rows(write_parquet({name: [5]}), [USER]) == [(5,)]
    assert read_rows(write(f"{name},user_id\n5,1\n"), [USER]) == [(1,)]


@pytest.mark.parametrize(
    ("header", "names"),
    [("User Id,userId", ["user_id"]), ("userid,z", ["user_id", "userid"]), ("c1_1,z", ["c11"])],
)
def test_a_spelling_is_not_matched_if_something_else_could_be_meant(write, header, names):
    with pytest.raises(DataError, match=f"no column `{names[0]}`"):
        read_rows(write(f"{header}\n5,1\n"), [Input(name, "id") for name in names])


def test_several_inputs_read_one_column(write, write_parquet):
    inputs = USER, Input("as_float", "float", column="user_id"), Input("listed", "ids", column=2)
    for path in (write("z,user_id\n1,5\n"), write_parquet({"z": [1], "user_id": [5]})):
        assert read_rows(path, inputs) == [(5, 5.0, [5])]


@pytest.mark.parametrize("separator", [",", "\t", " ", "::", ";"])
@pytest.mark.parametrize("header", ["", "who,what,when,liked,note\n", "Ratings\n"])
def test_columns_by_number(write, separator, header):
    text = (header + "1,a,100,0.5,x\n2,b,200,1,y\n").replace(",", separator)
    assert read_rows(write(text), numbered(1, 2, 4)) == [(1, *keys("a"), 0.5), (2, *keys("b"), 1)]


def test_header_settles_what_the_first_line_is(write):
    path, inputs = write("0,1,2\n5,6,1\n"), numbered(1, 2, 3)
    assert read_rows(path, inputs) == [(0, 1, 2), (5, 6, 1)]
    assert read_rows(path, inputs, header=True) == [(5, 6, 1)]
    path = write("5,abc,1\n6,7,0\n")
    assert read_rows(path, inputs) == [(6, 7, 0)]
    assert read_rows(path, inputs, header=False) == [(5, *keys("abc"), 1), (6, 7, 0)]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (INPUTS, "found 4 columns and no header.*`column = N`"),
        (numbered(1, 2, 5), "there is no column 5 for `y`, only 4"),
        (numbered(1, None, 4), "no header names `item`"),
    ],
)
def test_numbers_that_do_not_settle_the_columns(write, inputs, message):
    with pytest.raises(DataError, match=f"data.csv:1: .*{message}"):
        read_rows(write("1,2,3,4\n5,6,7,8\n"), inputs)


@pytest.mark.parametrize("title", ["0111161", "Good, Bad, Ugly (1966)", "Alien: Resurrection"])
@pytest.mark.parametrize("end", ["", "\n"])  # a blank line sends the block to the csv module
def test_two_colons(write, title, end):
    assert read_rows(write(f"1::{title}::10\n{end}"), INPUTS) == [(1, *keys(title), 10)]
    path = write(f'1::{title}::10::1373234211\n2::"a::b"::9::1373234212\n{end}')
    assert read_rows(path, numbered(1, 2, 3), header=False) == [
        (1, *keys(title), 10),
        (2, *keys("a::b"), 9),
    ]


def test_two_colons_inside_a_cell_are_text(write):
    assert read_rows(write("std::map,1\n"), INPUTS[1:]) == [(*keys("std::map"), 1)]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r'"say \"hi\", then go"', 'say "hi", then go'),
        (r'"say \"hi\""', 'say "hi"'),
        (r'"12\""', '12"'),
        (r'"a\",b"', 'a",b'),
        (r'"C:\\ \"x\" \N"', r'C:\ "x" \N'),
        ('"a \\"b\\"\nc \\"d\\""', 'a "b"\nc "d"'),
        (r'"C:\new\"', "C:\\new\\"),
        (r'"{""a"":""x\""y""}"', r'{"a":"x\"y"}'),
    ],
)
def test_quotes_as_spark_escapes_them_and_as_the_standard_does(write, written, text):
    assert read_rows(write(f"1,{written},1\n"), INPUTS) == [(1, *keys(text), 1)]


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("between", ["", "\n", "# a note\n"])
def test_a_stray_quote_swallows_no_rows(write, separator, between):
    text = f'user_id,item,y\n1,a,1\n1,"til dawn,1\n{between}1,b,0\n1,mix 12",0\n'
    with pytest.raises(DataError, match=r"data.csv:3: a quote opens.*--quote none"):
        read_rows(write(text.replace(",", separator)), INPUTS)


@pytest.mark.parametrize("end", ["", "\n"])
def test_quotes_as_text(write, end):
    path = write(f'user_id\titem\n1\t"til dawn\n{end}1\tmix 12"\n1\t"a"\n')
    assert read_rows(path, [ITEM], quotes=False) == list(zip(keys('"til dawn', 'mix 12"', '"a"')))


def test_paragraphs_in_a_cell_are_not_rows(write):
    text = "Good\n\nSo, all in all, fine"
    assert read_rows(write(f'user_id,y,item\n1,1,"{text}"\n'), INPUTS) == [(1, *keys(text), 1)]


@pytest.mark.parametrize("header", ["", "a,b\n"])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_bare_separators_are_a_row_to_predict_if_every_input_may_be_missing(
    write, header, separator
):
    inputs = Input("a", "id", missing=7), Input("b", "float", missing=8)
    path = write(f"{header},\n1,1\n,\n\n2,2\n".replace(",", separator))
    assert read_rows(path, inputs, for_prediction=True) == [(7, 8), (1, 1), (7, 8), (2, 2)]
    assert read_rows(path, inputs) == [(1, 1), (2, 2)]
    assert read_rows(path, [inputs[0], Input("b", "float")], for_prediction=True) == [
        (1, 1),
        (2, 2),
    ]


def test_each_file_of_a_folder_has_its_own_layout(write, tmp_path):
    texts = ["1,2,1\n", "y,item,user_id\n0,4,3\n", "5,6,1\n", "7;8;0\n", "y,item,user_id\n1,2,9\n"]
    for number, text in enumerate([*texts, "user_id,item,y\n1,1,1\n"]):
        write(text, f"{number}.csv")
    expected = [(1, 2, 1), (3, 4, 0), (5, 6, 1), (7, 8, 0), (9, 2, 1), (1, 1, 1)]
    assert read_rows(tmp_path, INPUTS) == expected


def test_escapes_in_a_cell_header_or_path_are_shown_as_text(write):
    escape = "\x1b]0;x\x07"
    for text in (f"user_id\n{escape}\n", f"z,a{escape}\n1,2\n"):
        with pytest.raises(DataError) as raised:
            read_rows(write(text, f"{escape}.csv"), [USER])
        assert str(raised.value).isprintable() and str(raised.value).count(r"\x1b]0;x\x07") == 2
