"""What a cell means, in text and in Parquet."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows

ID, FLOAT = Input("x", "id"), Input("x", "float")
IDS, FLOATS = Input("x", "ids", 3), Input("x", "floats", 2)
ID_OR_7, FLOAT_OR_7 = Input("x", "id", missing=7), Input("x", "float", missing=7)
IDS_OR_7, FLOATS_OR_7 = Input("x", "ids", 3, missing=7), Input("x", "floats", 2, missing=7)
HASHED_IDS = Input("x", "ids", 3, hash=10)


@pytest.fixture
def read_text(write):
    """Reads a cell that stands on line 3, in column 2."""

    def read(declared, cell):
        usual = "1 1" if declared.kind == "floats" else "1"
        return read_rows(write(f"row\tx\n1\t{usual}\n2\t{cell}\n"), [declared])[1][0]

    return read


@pytest.fixture
def read_parquet(tmp_path):
    def read(declared, column):
        path = tmp_path / "data.bin"
        pq.write_table(pa.table({"row": range(len(column)), " X": column}), path)
        return [value for (value,) in read_rows(path, [declared])]

    return read


@pytest.mark.parametrize(
    ("declared", "cell", "value"),
    [
        *((ID, cell, 5) for cell in ("5", " 5 ", "5.0", "5.00", "+5", "005", "5.000000e+00")),
        (ID, "-3", -3),
        (ID, "1e+05", 100_000),
        (ID, "9007199254740993.0", 2**53 + 1),
        (ID, str(2**63 + 1), -(2**63) + 1),
        (ID, "TRUE", 1),
        *((FLOAT, cell, 0.25) for cell in ("0.25", ".25", "+0.25", "2.5E-1", "0,25", "0,250")),
        (FLOAT, "-1.125", -1.125),
        (FLOAT, "true", 1),
        (FLOAT, "False", 0),
        *((each, cell, 7) for each in (ID_OR_7, FLOAT_OR_7) for cell in ("", " ", "NaN", "\\N")),
        *((IDS, cell, [1, 2]) for cell in ("1 2", "1,2", "1|2|", "[1, 2]", "( 1  2 )", "{1.0,2}")),
        *((IDS, cell, []) for cell in ("", "[]", "[ ]")),
        (IDS, "1 2 3 4 5", [3, 4, 5]),
        (IDS_OR_7, "", [7]),
        (IDS_OR_7, "[]", []),
        (HASHED_IDS, "['4', \"5\"]", [4, 5]),
        (HASHED_IDS, "", []),
        (FLOATS, "[0.5, -2]", [0.5, -2]),
        (FLOATS_OR_7, "", [7, 7]),
        (FLOATS_OR_7, "nan 1", [7, 1]),
    ],
)
def test_text(read_text, declared, cell, value):
    assert read_text(declared, cell) == value


@pytest.mark.parametrize(
    ("declared", "cell", "cause"),
    [
        (ID, "5.5", "`5.5` is not a whole number"),
        (ID, "abc", "`abc` is not a number.*`hash = n`"),
        (ID, "5.000", "ambiguous"),
        (ID, "1.23457E+11", "has lost its last digits"),
        (ID, str(2**64), "does not fit in 64 bits"),
        (FLOAT, "1,234", "ambiguous"),
        (FLOAT, "12%", "not a number"),
        (FLOAT, "-", "not a number"),
        (FLOAT, "1.2.3", "not a number"),
        (FLOAT, "1e39", "not finite"),
        (FLOAT, "inf", "not finite"),
        (FLOAT, "nan", "missing"),
        (IDS, "[1 2", r"`\[1` is not a number"),
        (IDS, "[1 ... 9]", "not a number"),
        (FLOATS, "1,,2", "gap"),
        (FLOATS, "1 2 3", "expected 2 numbers, found 3"),
        (FLOATS, "", "expected 2 numbers, found 0"),
    ],
)
def test_wrong_text(read_text, declared, cell, cause):
    with pytest.raises(DataError, match=rf"data.csv:3: column 2 \(`x`\): .*{cause}"):
        read_text(declared, cell)


@pytest.mark.parametrize(
    ("declared", "column", "values"),
    [
        (ID, pa.array([2**64 - 1], pa.uint64()), [-1]),
        (ID_OR_7, [5.0, float("nan"), None], [5, 7, 7]),
        (ID_OR_7, pa.nulls(1), [7]),
        (ID, pa.array(["5", "6", "5"]).dictionary_encode(), [5, 6, 5]),
        (ID, pa.array([b"5"], pa.large_binary()), [5]),
        (FLOAT, [True, False], [1, 0]),
        (FLOAT, [Decimal("1.25")], [1.25]),
        (FLOAT, [2**60], [2.0**60]),
        (IDS, [[1, 2, 3, 4], None, [], [5]], [[2, 3, 4], [], [], [5]]),
        (IDS, [4, None], [[4], []]),
        (IDS, ["1|2", None], [[1, 2], []]),
        (IDS_OR_7, [None, [1, None], []], [[7], [1, 7], []]),
        (HASHED_IDS, pa.array([["4", "5.0"]], pa.large_list(pa.string())), [[4, 5]]),
        (FLOATS, pa.array([[1, 2]], pa.list_(pa.float32(), 2)), [[1, 2]]),
        (FLOATS_OR_7, [[1.0, None], None], [[1, 7], [7, 7]]),
    ],
)
def test_parquet(read_parquet, declared, column, values):
    assert read_parquet(declared, column) == values


@pytest.mark.parametrize(
    ("declared", "column", "message"),
    [
        (ID, [1.0] * 9000 + [1.5], r"row 9001, column 2 \(`x`\): `1.5` is not a whole number"),
        (ID, pa.array([2.0**24], pa.float32()), "row 1.*lost its last digits"),
        (ID, [1, None], "row 2.*missing"),
        (ID, [[1]], "row 1.*list<.*neither numbers nor text"),
        (IDS, [[1, 2], [], [None]], "row 3.*missing"),
        (IDS, [[[1]]], "neither numbers nor text"),
        (FLOAT, [datetime.date(2024, 1, 2)], "`2024-01-02` is not a number"),
        (Input("xx", "id"), [1], "no column `xx`; the nearest is ` X`"),
    ],
)
def test_wrong_parquet(read_parquet, declared, column, message):
    with pytest.raises(DataError, match=f"data.bin: .*{message}"):
        read_parquet(declared, column)


def test_cut_parquet(tmp_path):
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"x": range(100)}), path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        read_rows(path, [ID])


@pytest.mark.parametrize(("rank", "samples"), [(0, 1), (1, 0)])
def test_types_and_shapes_also_of_an_empty_share(write, rank, samples):
    kinds = "id", "ids", "float", "floats"
    inputs = [Input(kind, kind, 2 if kind.endswith("s") else 1) for kind in kinds]
    (batch,) = FileData(write("1,2,3,4 5\n"), inputs, inputs, Share(4, rank, 2)).batches()
    tensors = batch["id"], *batch["ids"], batch["float"], batch["floats"]
    assert [tensor.dtype for tensor in tensors] == [torch.int64] * 3 + [torch.float32] * 2
    assert [tensor.shape for tensor in tensors] == [(samples,)] * 4 + [(samples, 2)]
