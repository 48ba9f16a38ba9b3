import math

import pyarrow.parquet as pq
import pytest
import torch

from nestc_runtime.model.metrics import evaluation as metrics
from nestc_runtime.sequences import queries as ranking
from tests.support.ranks import build, on_ranks
from tests.support.reference import shares

PROGRAM = """
pipeline ranked
const ROWS = 40
input query   : floats(2)
input history : ids(max = 50)
table items (rows = ROWS, dim = 2)
graph { past = drop_last(history); target = last(history) }
loss sampled_softmax(query, items, target)
metric hits   = hit_rate(query, items, target, k = 10, exclude = past)
metric error  = logloss(dot(query, query), dot(query, 0 * query))
metric gain   = ndcg(query, items, target, k = 10, exclude = past)
metric plain  = ndcg(query, items, target, k = 25)
"""


def batch_of(queries, histories):
    ids = torch.tensor([id for history in histories for id in history], dtype=torch.int64)
    return {"query": queries, "history": (ids, torch.tensor(list(map(len, histories))))}


def evaluate(package, ranks, rows, batches, seed=None):
    own = shares(batches, ranks, seed)

    def body(trainer):
        trainer.load_state_dict({"items.weight": rows})
        return trainer.evaluate(own[trainer.rank])

    first, *others = on_ranks(package, ranks, body)
    assert all(str(other) == str(first) for other in others)
    return first


def place_of(target, query, rows, excluded=()):
    """By sorting every row."""
    scores = [float(row @ query / row.norm()) for row in rows.double()]
    kept = [id for id in range(len(rows)) if id == target or id not in excluded]
    return sorted(kept, key=lambda id: (-scores[id], id)).index(target)


@pytest.fixture(scope="module")
def package():
    return build(PROGRAM, micro_batches=2, cluster="keys")


@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_are_those_of_a_full_sort(package, ranks, monkeypatch):
    # Several passes in mid-run, each over several blocks of queries and of rows.
    monkeypatch.setattr(metrics, "QUERIES_AT_ONCE", 25)
    monkeypatch.setattr(ranking, "_QUERIES", 7)
    monkeypatch.setattr(ranking, "_ROWS", 6)
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(12, 2, generator=random)[torch.randint(12, (40,), generator=random)]
    queries = torch.randn(70, 2, generator=random).index_fill(0, torch.tensor([5]), 0)
    histories = [torch.randint(40, (n % 23,), generator=random).tolist() for n in range(70)]
    assert any(history[-1] in history[:-1] for history in histories if history)
    batches = [batch_of(queries[n : n + 10], histories[n : n + 10]) for n in range(0, 70, 10)]
    found = evaluate(package, ranks, rows, batches, seed=1)

    samples = [
        (h[-1], q.double(), rows, h[:-1]) for q, h in zip(queries, histories, strict=True) if h
    ]
    places = torch.tensor([place_of(*sample) for sample in samples])
    plain = torch.tensor([place_of(*sample[:3]) for sample in samples])
    expected = {
        "hits": (places < 10).float().mean(),
        "error": torch.nn.functional.softplus(queries.square().sum(1)).mean(),
        "gain": ((places < 10) / torch.log2(places + 2)).mean(),
        "plain": ((plain < 25) / torch.log2(plain + 2)).mean(),
    }
    assert list(found) == list(expected)
    assert found == pytest.approx({name: float(value) for name, value in expected.items()})


def test_a_mask_and_weights_apply_to_a_ranking_metric():
    text = PROGRAM.partition("metric hits")[0] + "input w : float\n"
    text += "metric hits = hit_rate(query, items, target, k = 1, sample_weight = w, mask = w < 9)"
    rows = torch.tensor([[1.0, 0.0]] + [[0.0, 1.0]] * 39)
    batch = batch_of(rows[:1].expand(4, 2), [[0], [1], [0], []])
    found = evaluate(build(text), 2, rows, [batch | {"w": torch.tensor([3.0, 1, 9, 5])}])
    assert found == {"hits": 0.75}


def test_a_target_with_no_row_in_a_dynamic_table_is_a_miss():
    package = build("""pipeline unseen
    input query : floats(2)
    input item  : id
    table items (rows = dynamic, dim = 2)
    loss mse(items[item], query)
    metric hits = hit_rate(query, items, item, k = 10)
    metric gain = ndcg(query, items, item, k = 10)""")

    def body(trainer):
        def batch(*items):
            return {"query": torch.ones(len(items), 2), "item": torch.tensor(items)}

        untrained = trainer.evaluate([batch(10)])
        list(trainer.train([batch(10, 11)]))
        return untrained, trainer.evaluate([batch(999)]), trainer.evaluate([batch(10, 999)])["hits"]

    missed = {"hits": 0, "gain": 0}
    assert on_ranks(package, 2, body) == [(missed, missed, 0.5)] * 2


def test_with_no_target_a_metric_is_undefined(package):
    found = evaluate(package, 2, torch.ones(40, 2), [batch_of(torch.ones(2, 2), [[], []])])
    assert math.isnan(found["hits"]) and math.isnan(found["gain"])


@pytest.mark.parametrize("broken", [3, 30], ids=["the target", "another row"])
def test_a_row_that_is_not_a_number_is_no_hit(package, broken):
    rows = torch.ones(40, 2).index_fill(0, torch.tensor([broken]), torch.nan)
    assert math.isnan(evaluate(package, 1, rows, [batch_of(torch.ones(1, 2), [[3]])])["hits"])


@pytest.mark.slow
def test_popularity_scores_as_published_on_kuairand(public_data):
    train, test = (
        pq.read_table(public_data / f"kuairand/histories-{part}.parquet")["history"].to_pylist()
        for part in ("train", "test")
    )
    counts = torch.tensor([id for history in train for id in history]).bincount(minlength=7583)
    angles = 1 + counts / counts.max()
    rows, query = torch.stack([-angles.cos(), angles.sin()], 1), torch.tensor([1.0, 0.0])
    batches = [batch_of(query.expand(len(test), 2), test)]
    found = evaluate(build(PROGRAM.partition("metric plain")[0], ROWS=7583), 2, rows, batches)
    assert (round(found["hits"], 4), round(found["gain"], 4)) == (0.0436, 0.0233)
