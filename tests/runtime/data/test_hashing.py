"""Keys and buckets are part of the checkpoint format: none of these values may change."""

import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_runtime.data.columns import read_column
from nestc_runtime.data.hashing import bucket
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows

HASHED = Input("c", "id", hash=1000)


def signed(value):
    return (value + 2**63) % 2**64 - 2**63


def fnv1a(text):
    key = 0xCBF29CE484222325
    for byte in text.encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    return signed(key)


KEYS = {
    # The test vectors of FNV-1a's specification.
    "": signed(0xCBF29CE484222325),
    "a": signed(0xAF63DC4C8601EC8C),
    "foobar": signed(0x85944171F73967E8),
    " foobar\u00a0": signed(0x85944171F73967E8),
    "cafe\u0301s": fnv1a("caf\u00e9s"),
    "0": 0,
    "5": 5,
    " 5.0 ": 5,
    "-7": -7,
    "-9223372036854775808": -(2**63),
    "9223372036854775808": -(2**63),
    "18446744073709551615": -1,
} | {
    text: fnv1a(text)
    for text in ("05", "+5", "-0", "-", "5.", "5.00", ".0", "1e3", "é", "NA", str(2**64))
}


@pytest.mark.parametrize(("text", "key"), KEYS.items())
def test_key_of_text(write, text, key):
    assert read_column(pa.array([text]), HASHED).to_pylist() == [key]
    assert read_rows(write(f"c,x\n{text},1\n"), [HASHED]) == [(key,)]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("-.019a", max_size=6) | st.integers(-(2**65), 2**65).map(str))
def test_key_is_the_integer_or_else_the_hash(text):
    number = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0)?", text)
    fits = number and -(2**63) <= int(number[1]) < 2**64
    expected = signed(int(number[1])) if fits else fnv1a(text)
    assert read_column(pa.array([text]), HASHED).to_pylist() == [expected]


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.string()])
def test_every_type_of_column_agrees(kind):
    assert read_column(pa.array([5, None]).cast(kind), HASHED).to_pylist() == [5, KEYS[""]]


def test_missing_replaces_the_key_of_an_empty_cell(write):
    declared = [Input("c", "id", missing=3, hash=10)]
    assert read_rows(write("c,x\n,1\n"), declared) == [(3,)]
    assert read_rows(write("c,x\n\u00a0,1\n"), declared) == [(3,)]


@pytest.mark.parametrize("missing", [-1, 2**63 - 1])
def test_a_missing_id_keeps_all_its_bits(write, missing):
    assert read_rows(write("c,x\n,1\n"), [Input("c", "id", missing=missing)]) == [(missing,)]


def test_buckets():
    keys = np.array([0, 1234567], np.int64)
    splitmix64 = [0xE220A8397B1DCDAF, 6457827717110365317]  # its published first outputs
    for n in (1, 100_000, 2**62 + 1):
        assert bucket(keys, n).tolist() == [value % n for value in splitmix64]
    assert keys.tolist() == [0, 1234567]


def test_patterned_keys_spread_evenly():
    counts = np.bincount(bucket(np.arange(-40_000, 40_000, 8), 4))
    assert len(counts) == 4
    assert counts.min() > 2350


def test_a_trainer_can_hash_without_pyarrow():
    code = "import sys, nestc_runtime.data.hashing; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
