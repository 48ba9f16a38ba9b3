"""`load(folder, partial=True)` takes what fits of another program's checkpoint, and says so."""

import pytest
import torch

from nestc_runtime.errors import StateError
from tests.support.ranks import build, on_ranks
from tests.support.resumable import assert_same, everything, train

OLD = """\
pipeline warm
input user  : id
input item  : id
input city  : id(hash = 11)
input click : float
table users  (rows = 50, dim = 4)
table items  (rows = dynamic, dim = 4, evict_after = 2)
table cities (rows = 13, dim = 4)
graph {
  first  = relu(linear(concat(users[user], items[item], cities[city]), 6))
  second = relu(linear(first, 5))
  logit  = linear(second, 1)
}
loss bce(logit, click)
train { batch = 12; sparse = adagrad(lr = 0.1); dense = adam(lr = 0.1) }
"""
NEW = (
    OLD.replace("rows = 50", "rows = 80")
    .replace("graph {", "table tastes (rows = 80, dim = 1)\ngraph {")
    .replace("linear(second, 1)", "linear(second, 1) + tastes[user]")
    .replace("first, 5", "first, 7")
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")

    def body(trainer):
        train(trainer, 0, 3)
        trainer.save(folder)
        return everything(trainer)

    return folder, on_ranks(build(OLD), 2, body, seed=1)[0]


def test_a_grown_table_a_new_one_and_a_wider_layer_are_listed_and_the_rest_is_kept(saved):
    folder, old = saved

    def body(trainer):
        fresh = everything(trainer)
        taken, state = trainer.load(folder, partial=True), everything(trainer)
        train(trainer, 0, 2)
        return taken, fresh, state, everything(trainer)["items.ids"]

    taken, fresh, state, later_ids = on_ranks(build(NEW), 3, body, seed=1)[2]
    widened = ["second.weight", "second.bias", "logit.weight"]
    assert taken.grown == ["users.weight"]
    assert (taken.new, taken.left, taken.new_state) == (["tastes.weight", *widened], widened, [])
    assert set(taken.kept) == {
        *("items.weight", "cities.weight", "first.weight", "first.bias", "logit.bias")
    }
    wanted = fresh | {k: x for k, x in old.items() if k.startswith((*taken.kept, "items.ids"))}
    for name in ("users.weight", "users.weight.sum"):
        wanted[name] = torch.cat([old[name], fresh[name][50:]])
    assert_same(state, wanted)
    assert set(old["items.ids"].tolist()) - set(later_ids.tolist()), "rows go on ageing"


@pytest.mark.parametrize(
    ("old", "new", "lost", "new_state"),
    [
        ("hash = 11", "hash = 13", ["cities.weight"], []),
        ("users[user]", "users[hash_cross(user, city, n = 50)]", ["users.weight"], []),
        ("rows = 50", "rows = 40", ["users.weight"], []),
        ("(rows = 13,", "(optimizer = adam(lr = 0.1), rows = 13,", [], ["cities.weight"]),
    ],
)
def test_another_hash_fewer_rows_or_another_optimizer(saved, old, new, lost, new_state):
    with build(OLD.replace(old, new)).Trainer() as trainer:
        fresh = everything(trainer)
        taken, state = trainer.load(saved[0], partial=True), everything(trainer)
    assert (taken.new, taken.left, taken.new_state) == (lost, lost, new_state)
    assert all(state[name].equal(fresh[name]) for name in lost)
    assert all(state[name].equal(saved[1][name]) for name in taken.kept)


def test_a_checkpoint_of_which_nothing_fits_is_refused(saved):
    text = "pipeline other\ninput x : float\ngraph { y = linear(x, 1) }\nloss mse(y, 0)"
    with build(text).Trainer() as trainer, pytest.raises(StateError, match="no weight of it fits"):
        trainer.load(saved[0], partial=True)
