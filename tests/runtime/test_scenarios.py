"""Faults that users of other systems have met, each with numbers that can be checked by hand."""

import pytest
import torch
from torch import nn

from nestc_runtime.errors import BatchError
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import assert_same_state, shares, split, state_of

# So far out, bce's slope is exactly 1. In a batch of n samples, each use of a row therefore has
# gradient `gain` / n, and the bias has `pull` / n.
PROGRAM = """\
pipeline scenario

const ROWS = 10

input keys : ids(max = 8)
input gain : float
input pull : float

table items (rows = ROWS, dim = 1, init = zeros, shard = rows)

graph {
  total = sum(items[keys])
  shift = linear(gain * 0, 1)
}

loss bce(total * gain + shift * pull + 1000, 0)

output total   = total
output average = mean(items[keys])

train { sparse = sgd(lr = 1), dense = sgd(lr = 1) }
"""
ADAGRAD = "adagrad(lr = 0.1)"


def batch(*lists, gain=1, pull=0):
    """A sample for each list of ids. `gain` and `pull` are one number, or one for each sample."""
    ids = torch.tensor([key for keys in lists for key in keys], dtype=torch.int64)
    ones = torch.ones(len(lists))
    return {
        "keys": (ids, torch.tensor([len(keys) for keys in lists], dtype=torch.int64)),
        "gain": ones * torch.tensor(gain),
        "pull": ones * torch.tensor(pull),
    }


def train(package, *batches_by_rank, weights=None):
    """The state that the ranks agree on afterwards."""

    def body(trainer):
        trainer.load_state_dict(weights or {}, strict=False)
        for _ in trainer.train(batches_by_rank[trainer.rank]):
            pass
        return state_of(trainer)

    first, *others = on_ranks(package, len(batches_by_rank), body, device=hostile())
    for state in others:
        torch.testing.assert_close(state, first, rtol=0, atol=0)
    return first


def rows(state, column="weight"):
    return state[f"items.{column}"].flatten().tolist()


def owned_ids(trainer):
    shard = trainer._model.shard
    return torch.cat([ids for ids, _ in shard.dump(shard.tables[0])]).tolist()


@pytest.fixture(scope="module")
def owned_by_two():
    return on_ranks(build(PROGRAM), 2, owned_ids)


@pytest.mark.slow
def test_a_rank_whose_lists_are_all_empty_gets_zeros_and_changes_no_row():
    given = [batch([], [], gain=4), batch([2, 3], [3], gain=4)]

    def body(trainer):
        trainer.load_state_dict({"items.weight": torch.ones(10, 1)}, strict=False)
        (outputs,) = trainer.predict([given[trainer.rank]])
        list(trainer.train([given[trainer.rank]]))
        return outputs, trainer.state_dict()

    (outputs, state), _ = on_ranks(build(PROGRAM, micro_batches=2), 2, body)
    assert outputs["total"].tolist() == outputs["average"].tolist() == [[0], [0]]
    assert rows(state) == [1, 1, 0, -1, 1, 1, 1, 1, 1, 1]


def test_nine_samples_on_four_ranks_in_batches_of_two_give_nine_predictions_in_order():
    pairs = split(batch(*([key] for key in range(9))), [2, 2, 2, 2, 1])

    def body(trainer):
        trainer.load_state_dict({"items.weight": torch.arange(10.0)[:, None]}, strict=False)
        return [
            out["total"].flatten().tolist() for out in trainer.predict(pairs[trainer.rank :: 4])
        ]

    found = on_ranks(build(PROGRAM, micro_batches=2, cluster="keys"), 4, body)
    assert found == [[[0, 1], [8]], [[2, 3]], [[4, 5]], [[6, 7]]]


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", range(4))
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_key_that_rests_for_a_step_comes_back_updated(lookahead, ranks):
    batches = [batch([a], [b], gain=2) for a, b in [(1, 2), (3, 4), (1, 3)]]
    state = train(build(PROGRAM, lookahead=lookahead), *shares(batches, ranks))
    assert rows(state) == [0, -2, -1, -2, -1, 0, 0, 0, 0, 0]


def test_rows_on_different_ranks_are_pooled_as_one_list(owned_by_two):
    keys = [*owned_by_two[0][:2], owned_by_two[1][0]]
    table = torch.zeros(10, 1)
    table[keys, 0] = torch.tensor([1.0, 2, 9])

    def body(trainer):
        trainer.load_state_dict({"items.weight": table}, strict=False)
        (outputs,) = trainer.predict([batch(keys)])
        return outputs["average"].item(), outputs["total"].item()

    assert on_ranks(build(PROGRAM), 2, body) == [(4, 12), (4, 12)]


def test_one_id_three_times_is_one_adagrad_update():
    state = train(build(PROGRAM, sparse=ADAGRAD), [batch([5, 5], gain=2)], [batch([5], gain=2)])
    assert (rows(state)[5], rows(state, "weight.sum")[5]) == pytest.approx((-0.1, 9))


def test_two_micro_batches_are_one_adagrad_update_with_their_mean():
    package = build(PROGRAM, sparse=ADAGRAD, micro_batches=2)
    state = train(package, [batch([5], [5], [5], [5], gain=[1, 1, 3, 3])])
    assert (rows(state)[5], rows(state, "weight.sum")[5]) == pytest.approx((-0.1, 4))


def test_a_dense_gradient_and_a_remote_row_s_are_clipped_by_one_norm(owned_by_two):
    remote = owned_by_two[1][0]
    weights = {"shift.bias": torch.zeros(1)}
    state = train(
        build(PROGRAM, clip_norm=1), [batch([remote], gain=4, pull=3)], [], weights=weights
    )
    assert (state["shift.bias"].item(), rows(state)[remote]) == pytest.approx((-0.6, -0.8))


def test_a_table_used_for_a_history_and_a_target_has_one_update_a_row():
    text = PROGRAM.replace("= sum(items[keys])", "= sum(items[keys]) + items[target]")
    package = build(f"{text}input target : id", sparse=ADAGRAD)
    state = train(package, [batch([5, 6]) | {"target": torch.tensor([5])}], [])
    assert rows(state)[5:7] == pytest.approx([-0.1, -0.1])
    assert rows(state, "weight.sum")[5:7] == [4, 1]


WIDTHS = """\
pipeline widths
input keys : ids(max = 8)
input gain : float
table t1    (rows = 10, dim = 1,    init = normal(std = 1))
table t3    (rows = 10, dim = 3,    init = normal(std = 1))
table t1280 (rows = 10, dim = 1280, init = normal(std = 1))
graph { pooled = concat(sum(t1[keys]), mean(t3[keys]), sum(t1280[keys])) }
loss mse(pooled * gain, 1)
train { sparse = sgd(lr = 100) }
"""


@pytest.mark.slow
def test_widths_1_3_and_1280_train_as_embedding_bags():
    batches = [batch([1, 2, 2], [], [9], [0, 1]), batch([2], [3, 9], [], [1, 1, 4], gain=0.5)]
    package = build(WIDTHS)
    (first,) = on_ranks(package, 1, lambda trainer: trainer.state_dict())
    bags = nn.ModuleDict(
        {
            name: nn.EmbeddingBag.from_pretrained(first[f"{name}.weight"], freeze=False, mode=mode)
            for name, mode in [("t1", "sum"), ("t3", "mean"), ("t1280", "sum")]
        }
    )
    optimizer = torch.optim.SGD(bags.parameters(), lr=100)
    for each in batches:
        ids, lengths = each["keys"]
        pooled = torch.cat([bag(ids, lengths.cumsum(0) - lengths) for bag in bags.values()], 1)
        optimizer.zero_grad()
        (pooled * each["gain"][:, None] - 1).square().mean().backward()
        optimizer.step()
    assert_same_state(train(package, *shares(batches, 2)), bags.state_dict())


@pytest.mark.parametrize("wrong", [10, -1])
def test_an_id_out_of_range_on_one_rank_stops_all_and_changes_no_row(wrong):
    given = [[batch([1], gain=2), batch([3])], [batch([2], gain=2), batch([4, wrong])]]

    def body(trainer):
        with pytest.raises(BatchError, match=f"^step 1, rank 1: input `keys` has id {wrong}, "):
            list(trainer.train(given[trainer.rank]))
        return trainer.steps, rows(trainer.state_dict())

    assert on_ranks(build(PROGRAM), 2, body) == [(1, [0, -1, -1, 0, 0, 0, 0, 0, 0, 0])] * 2


def test_multiples_of_eight_are_spread_evenly_over_four_ranks():
    owned = on_ranks(build(PROGRAM, ROWS=80_000), 4, owned_ids)
    counts = [sum(key % 8 == 0 for key in ids) for ids in owned]
    assert sum(counts) == 10_000
    assert counts == pytest.approx([2_500] * 4, abs=300)
