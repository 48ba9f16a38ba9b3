from dataclasses import replace
from pathlib import Path

import pytest

import nestc_dsl
from nestc_codegen.lower import lower
from nestc_runtime.spec import Cost, Ids, Label, Lookup, Loss, Pass, Target
from tests.support.dense_graphs import defined, files_of

EVERYTHING = Path(__file__).parent / "everything.nest"


@pytest.fixture(scope="module")
def spec():
    return lower(nestc_dsl.load(EVERYTHING))


def test_the_literal_is_the_spec(spec):
    assert defined(files_of(EVERYTHING.read_text()), "spec.py", "SPEC") == spec


def test_tables_are_grouped_by_width_and_optimizer(spec):
    found = [(g.dim, g.optimizer.name, [table.name for table in g.tables]) for g in spec.groups]
    assert found == [
        (4, "rowwise_adagrad", ["users", "items"]),
        (4, "adam", ["kinds"]),
        (2, "rowwise_adagrad", ["unused"]),
    ]


def test_losses_targets_and_training_settings(spec):
    assert spec.losses[:3] == (
        Loss(),
        Loss(0.5, Ids("history")),
        Loss(0.1, Ids("history", drop_last=1)),
    )
    assert spec.train.targets == (
        Target(Ids("actions", drop_first=1), 5),
        Target(Ids("genre"), 4),
        Target(Ids("actions", last=True), 5),
    )
    assert (spec.sample_group, spec.clip_norm) == (2, 1)
    assert spec.dense_optimizer.options["betas"] == (0.8, 0.99)


def test_each_pass_needs_only_what_it_reaches():
    text = """
        pipeline p
        input a : ids(max = 4)
        input b : ids(max = 4)
        input user : id
        input label : float
        table t (rows = 5, dim = 1)
        graph {
          rows = t[a]
          pooled = sum(rows) + mean(t[a]) + t[last(b)]
          unused = t[user]
        }
        loss bce(pooled, label)
        output product = rows * t[b] * t[a]
    """
    spec = lower(nestc_dsl.parse(text))
    pooled = Lookup("t", Ids("a"), pooled=True), Lookup("t", Ids("b", last=True), pooled=True)
    labels = (Label("label"),)
    assert replace(spec.train, costs=()) == Pass(("a", "b", "label"), pooled, labels=labels)
    assert spec.evaluate == Pass(())
    rows = Lookup("t", Ids("a")), Lookup("t", Ids("b"))
    aligned, costs = ((Ids("a"), Ids("b")),), (Cost(Ids("a"), each=3), Cost(Ids("b"), each=1))
    assert spec.predict == Pass(("a", "b"), rows, aligned=aligned, costs=costs)
