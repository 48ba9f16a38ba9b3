"""The three index back ends give the same answers."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_runtime.core.hashing import bucket, mix
from nestc_runtime.core.indexing.backend import ABSENT
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.devices import CpuDevice, VirtualDevice

ANY_KEY = st.integers(-(2**63), 2**63 - 1)
# On the host, close keys are marked in a bitmap, and scattered ones hashed.
KEYS = st.lists(st.integers(0, 300), max_size=60) | st.lists(ANY_KEY | st.integers(-2, 70))
DEVICES = {
    "host": CpuDevice,
    "torch": lambda: VirtualDevice(kernels="host"),
    "triton": VirtualDevice,
}
on_each_backend = pytest.mark.parametrize("name", DEVICES)


@contextmanager
def backend_with(name, *lists):
    device = DEVICES[name]()
    with device.blocking():
        backend = device.indexing
        yield backend, *backend.upload([torch.tensor(each, dtype=torch.int64) for each in lists])


@on_each_backend
@settings(deadline=None, derandomize=True, max_examples=40)
@given(KEYS, st.lists(ANY_KEY | st.integers(-2, 400)))
def test_each_key_has_one_place_and_any_other_is_absent(name, keys, others):
    with backend_with(name, keys, keys + others) as (backend, given_keys, sought):
        padded = backend.distinct(given_keys)
        distinct = padded.unpadded().keys.tolist()
        assert sorted(distinct) == sorted(set(keys))
        assert set(padded.keys[len(distinct) :].tolist()) <= {ABSENT}
        places = padded.inverse.tolist()
        assert [distinct[place] for place in places] == keys
        place_of = {key: place for place, key in enumerate(distinct)}
        assert padded.find(sought).tolist() == [place_of.get(x, ABSENT) for x in keys + others]
        order, starts = padded.unpadded().occurrences()
        assert order.tolist() == sorted(range(len(keys)), key=places.__getitem__)
        assert starts.diff().tolist() == [keys.count(key) for key in distinct]


@on_each_backend
@settings(deadline=None, derandomize=True, max_examples=20)
@given(st.lists(st.integers(0, 10)))
def test_counting_sort_is_stable_and_puts_padding_last(name, labels):
    with backend_with(name, labels) as (backend, given_labels):
        order, starts = backend.counting_sort(given_labels, 10)
        assert order.tolist() == sorted(range(len(labels)), key=labels.__getitem__)
        assert starts.diff().tolist() == [labels.count(label) for label in range(10)]


@on_each_backend
def test_lists_are_cut_and_reordered_across_many_programs(name):
    lists = [
        list(range(1000 * n, 1000 * n + length)) for n, length in enumerate([900, 0, 1, 700, 800])
    ]
    with backend_with(name, [x for each in lists for x in each]) as (backend, values):
        jagged = Jagged.from_lengths(values, torch.tensor([len(each) for each in lists]))
        cut = (
            jagged.last(750, backend)
            .trimmed(1, 2, backend)
            .take(torch.tensor([4, 1, 0, 2]), backend)
        )
        found = [part.tolist() for part in cut.values.split(cut.lengths.tolist())]
    assert found == [lists[n][-750:][1:-2] for n in (4, 1, 0, 2)]


@given(ANY_KEY, st.integers(1, 2**63 - 1))
def test_a_bucket_is_the_unsigned_remainder(key, n):
    keys = np.array([key])
    assert bucket(keys, n).tolist() == [int(mix(keys).view(np.uint64)[0]) % n]
