import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_runtime.core.keys import ABSENT, counting_sort, deduplicate

ANY_KEY = st.integers(-(2**63), 2**63 - 1)
# Close keys are marked in a bitmap, and scattered ones hashed.
KEYS = st.lists(st.integers(0, 300), max_size=60) | st.lists(ANY_KEY | st.integers(-2, 70))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(KEYS, st.lists(ANY_KEY | st.integers(-2, 400)))
def test_each_key_has_one_place_and_any_other_is_absent(keys, others):
    distinct, places = deduplicate(np.array(keys, np.int64))
    assert sorted(distinct.keys) == sorted(set(keys))
    assert distinct.keys[places].tolist() == keys
    place_of = {key: place for place, key in enumerate(distinct.keys.tolist())}
    found = distinct.find(np.array(keys + others, np.int64))
    assert found.tolist() == [place_of.get(key, ABSENT) for key in keys + others]


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 9)))
def test_collect_is_a_stable_sort(labels):
    items, starts = counting_sort(np.array(labels, np.int64), np.arange(len(labels)), 10)
    assert items.tolist() == sorted(range(len(labels)), key=labels.__getitem__)
    assert np.diff(starts).tolist() == [labels.count(label) for label in range(10)]
