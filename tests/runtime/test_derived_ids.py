"""`bucketize` and `hash_cross`, whose values are part of the checkpoint format."""

import pytest
import torch

import nestc_dsl
from nestc_codegen.lower import lower
from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.errors import BatchError
from tests.support.production import crossed

HEAD = """
pipeline derived
input a : id; input b : id; input x : float; input h : ids(max = 3); input g : ids(max = 3)
table t (rows = dynamic, dim = 1)
"""
BATCH = {
    "a": torch.tensor([1, -5, 2**62 + 1]),
    "b": torch.tensor([2, 0, 2**62]),
    "x": torch.tensor([0.1, -3, 0.7]),
    "h": (torch.tensor([4, 5, 6]), torch.tensor([2, 0, 1])),
    "g": (torch.tensor([7, 8, 9]), torch.tensor([2, 0, 1])),
}


def ids_of(expression, batch=BATCH):
    spec = lower(nestc_dsl.parse(f"{HEAD}loss average(t[{expression}])"))
    columns = checked(snapshot(batch, set(batch)), spec, spec.train)
    return columns.view(spec.train.lookups[0].ids).values.tolist()


def test_a_value_at_a_bound_is_in_the_bucket_above_it():
    assert ids_of("bucketize(x, [-3, 0.1, 0.7, 1])") == [2, 1, 3]
    assert ids_of(f"bucketize(a, [0, {2**62 + 1}, {2**62 + 2}])") == [1, 0, 2]
    assert ids_of("bucketize(drop_first(h), [5])") == [1]


def test_crosses_keep_their_values():
    assert ids_of("hash_cross(a, b, n = 1000)") == [227, 24, 450]
    n, (a, b) = 2**40, (BATCH["a"].tolist(), BATCH["b"].tolist())
    expected = [crossed([b[0], 4, 7], n), crossed([b[0], 5, 8], n), crossed([b[2], 6, 9], n)]
    assert ids_of("hash_cross(b, h, g, n = 2 ** 40)") == expected
    expected = [crossed(ids, n) for ids in zip([5, 0, 6], a, [1, 0, 1], strict=True)]
    assert ids_of("hash_cross(last(h), a, bucketize(x, [0]), n = 2 ** 40)") == expected


def test_crossed_lists_must_be_equally_long():
    batch = BATCH | {"g": (torch.tensor([7, 8, 9]), torch.tensor([1, 1, 1]))}
    with pytest.raises(BatchError, match="`h` and `g` are combined token by token"):
        ids_of("hash_cross(h, g, n = 9)", batch)
