"""The kernels that take several bytes at once, at every length and near the text's two ends."""

import random

import numpy as np
import pyarrow as pa

from nestc_runtime.data import scan
from nestc_runtime.data.values import text_buffers


def test_cells_of_any_length_are_split_whole_and_nothing_is_written_past_them():
    choose = random.Random(0)
    for _ in range(300):
        rows = [
            [b"x" + bytes(choose.choices(b"a1\xff\x89 ", k=choose.randrange(40))), b"y", b"", b"z"]
            for _ in range(choose.randint(1, 4))
        ]
        wanted = np.array([True, False, True, True])
        text = np.frombuffer(b"".join(b"\t".join(row) + b"\n" for row in rows), np.uint8)
        room, ends = np.full(len(text) + 16, 7, np.uint8), np.zeros(3 * len(rows), np.int32)
        assert scan.split_lines(text, ord("\t"), scan.QUOTE, wanted, 4, room[: len(text)], ends)
        cells = [cell.tobytes() for cell in np.split(room, ends)[:-1]]
        assert cells == [row[column] for row in rows for column in (0, 2, 3)]
        assert (room[len(text) :] == 7).all()


def read_floats(cells, missing):
    ways, rows = np.array([scan.AS_FLOAT]), np.arange(len(cells))
    ids, floats = np.empty((1, len(rows)), np.int64), np.empty((1, len(rows)), np.float32)
    scan.read_plain(*text_buffers(pa.array(cells)), rows, ways, np.array([missing]), ids, floats)
    return None if ways[0] == scan.UNREAD else floats[0].tolist()


def test_digits_of_any_number_are_read_as_python_reads_them():
    choose = random.Random(0)
    cells = ["".join(choose.choices("0123456789", k=choose.randrange(16))) for _ in range(3000)]
    cells += ["99999999", "00000000", "-1", "0.5", "1234.567"]
    assert read_floats(cells, -7.0) == np.float32([float(cell or -7) for cell in cells]).tolist()


def test_any_other_byte_among_digits_is_left_to_the_slow_way():
    for other in set(map(chr, range(256))) - set("0123456789.-"):
        for cell in (other, f"{other}12", f"1{other}2", f"123456{other}"):
            assert read_floats(["12345678", cell], 0.0) is None
    assert read_floats(["12345678", ""], np.nan) is read_floats([""], np.nan) is None
