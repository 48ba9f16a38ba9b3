from dataclasses import replace

import numpy as np
import pytest

from nestc_runtime.data.generated import HELD_OUT_STEPS, TRAINING_STEPS, GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.spec import Call, Group, Ids, Input, Lookup, Pass, Spec, Table, Target
from tests.support.data_files import samples_of

INPUTS = (
    Input("user", "id"),
    Input("seen", "ids", 9),
    Input("acts", "ids", 4),
    Input("next", "ids", 20),
    Input("counts", "floats", 3),
    Input("click", "float", label=True),
)
TABLES = tuple(
    Table(name, rows, Call("zeros")) for name, rows in {"a": 1000, "b": 75, "c": 1}.items()
)
NEEDS = Pass(
    inputs=tuple(declared.name for declared in INPUTS),
    lookups=tuple(
        Lookup(table, Ids(name))
        for table, name in [("a", "user"), ("a", "seen"), ("b", "seen"), ("c", "acts")]
    ),
    targets=(Target(Ids("next"), classes=5),),
    aligned=((Ids("acts"), Ids("next", drop_first=2)), (Ids("seen", drop_last=1), Ids("acts"))),
)
GROUPS = (Group(4, Call("sgd"), (), TABLES),)
SPEC = Spec("p", INPUTS, GROUPS, NEEDS, NEEDS, NEEDS, (), (), (), 2000, Call("sgd"))


def first(share, seed=0, held_out=False, **position):
    return samples_of(next(GeneratedData(SPEC, share, seed, held_out).batches(**position)))


@pytest.fixture(scope="module")
def columns():
    return dict(zip(NEEDS.inputs, zip(*first(Share(2000)), strict=True), strict=True))


def test_ids_fit_every_table_and_target(columns):
    assert set(columns["user"]) <= set(range(1000))
    for name, limit in {"seen": 75, "acts": 1, "next": 5}.items():
        assert set(np.concatenate(columns[name])) == set(range(limit))


def test_ids_are_skewed(columns):
    assert 0.25 < np.mean(np.array(columns["user"]) < 10) < 0.5


def test_aligned_lists_are_equal_in_length(columns):
    lists = zip(columns["seen"], columns["acts"], columns["next"], strict=True)
    assert {tuple(map(len, each)) for each in lists} == {(n + 1, n, n + 2) for n in range(1, 5)}


def test_labels_follow_ids_and_floats(columns):
    click, counts = np.array(columns["click"]), np.array(columns["counts"])
    assert set(click) == {0, 1}
    assert counts.min() > 0
    assert np.corrcoef(click, np.array(columns["user"]) % 2)[0, 1] > 0.5
    assert np.corrcoef(click, counts[:, 0])[0, 1] > 0.3


@pytest.mark.parametrize("ranks", [2, 5])
def test_global_batches_are_the_same_on_any_number_of_ranks(ranks):
    parts = [first(Share(10, rank, ranks, sample_group=4)) for rank in range(ranks)]
    assert [sample for part in parts for sample in part] == first(Share(10))


def test_each_seed_epoch_step_and_purpose_has_its_own_samples():
    changes = {}, {"seed": 1}, {"epoch": 1}, {"start": 1}, {"held_out": True}
    assert len({str(first(Share(10), **change)) for change in changes}) == len(changes)


def test_steps_and_inputs_of_each_purpose():
    spec = replace(SPEC, evaluate=Pass(("click",)))
    training = list(GeneratedData(spec, Share(2), 0).batches())
    held_out = list(GeneratedData(spec, Share(2), 0, held_out=True).batches())
    assert (len(training), len(held_out)) == (TRAINING_STEPS, HELD_OUT_STEPS)
    assert (tuple(training[0]), tuple(held_out[0])) == (NEEDS.inputs, ("click",))
    assert samples_of(training[7]) == first(Share(2), start=7)
