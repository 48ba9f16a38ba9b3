"""`top_k` equals a full sort of the table, wherever its rows and its queries lie."""

import pytest
import torch

from nestc import BatchError
from nestc_runtime.distributed.network import Network
from nestc_runtime.sequences import queries as ranking
from tests.support.ranks import build, hostile, on_ranks, outcomes_on_ranks
from tests.support.reference import shares

PROGRAM = """
pipeline retrieved
const ROWS = 40
const DIM = 2
input query : floats(DIM)
input seen  : ids(max = 50)
table items (rows = ROWS, dim = DIM)
loss mse(sum(items[seen]), query)
output unseen = top_k(query, items, 7, exclude = seen)
output best   = top_k(query, items, k = 3)
output same   = query
"""


def batch_of(queries, lists):
    ids = torch.tensor([id for seen in lists for id in seen], dtype=torch.int64)
    return {"query": queries, "seen": (ids, torch.tensor(list(map(len, lists))))}


def full_sort(query, rows, k, excluded=()):
    scores = [float(row @ query.double() / row.norm()) for row in rows.double()]
    kept = sorted(set(range(len(rows))) - set(excluded), key=lambda id: (-scores[id], id))
    return [*kept, *[-1] * k][:k]


def predict(package, ranks, weights, batches, seed=None, **options):
    """The outputs of all ranks' batches, in the order of the global batches."""
    own = shares(batches, ranks, seed)

    def body(trainer):
        trainer.load_state_dict(weights)
        return list(trainer.predict(own[trainer.rank]))

    found = on_ranks(package, ranks, body, **options)
    parts = [each[step] for step in range(len(batches)) for each in found if step < len(each)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize(
    ("ranks", "settings", "options"),
    [
        (1, {}, {}),
        (3, {"micro_batches": 2, "cluster": "keys", "balance": "tokens"}, {}),
        (2, {"shard": "replicated", "lookahead": 2}, {"device": hostile()}),
    ],
)
def test_top_k_is_a_full_sort_in_which_the_lower_id_wins_a_tie(
    ranks, settings, options, monkeypatch
):
    monkeypatch.setattr(ranking, "_QUERIES", 4)
    monkeypatch.setattr(ranking, "_ROWS", 5)
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(12, 2, generator=random)[torch.randint(12, (40,), generator=random)]
    queries = torch.randn(40, 2, generator=random).index_fill(0, torch.tensor([5]), 0)
    lists = [torch.randperm(40, generator=random)[:n].tolist() for n in range(40)]
    batches = [batch_of(queries[n : n + 10], lists[n : n + 10]) for n in range(0, 40, 10)]
    package = build(PROGRAM, **settings)
    found = predict(package, ranks, {"items.weight": rows}, batches, seed=2, **options)
    assert found["best"].dtype == torch.int64 and found["same"].equal(queries)
    assert found["best"].tolist() == [full_sort(query, rows, 3) for query in queries]
    pairs = zip(queries, lists, strict=True)
    assert found["unseen"].tolist() == [full_sort(query, rows, 7, seen) for query, seen in pairs]


def test_a_dynamic_table_gives_its_own_ids_of_any_size():
    ids = torch.tensor([-(2**63), 0x7F800001_7F800001, 2**63 - 1])  # one has the bits of a NaN
    weights = {"items.ids": ids, "items.weight": torch.tensor([[1.0, 0], [1, 1], [0, 1]])}
    batch = batch_of(torch.tensor([[1.0, 0], [0, 1]]), [[], ids[1:2].tolist()])
    found = predict(build(PROGRAM.replace("= ROWS", "= dynamic")), 2, weights, [batch])
    assert found["best"].tolist() == [ids.tolist(), ids.tolist()[::-1]]
    assert found["unseen"][1].tolist() == [2**63 - 1, -(2**63), *[-1] * 5]


def test_the_model_alone_gives_the_same_ids():
    batch = batch_of(torch.randn(5, 2), [[1, 2], [], [3], [4], [5]])
    with build(PROGRAM).Trainer() as trainer:
        (piped,) = trainer.predict([batch])
        assert trainer.model.run("predict", batch)["unseen"].equal(piped["unseen"])


def test_a_query_that_is_not_finite_is_named_on_every_rank():
    package = build(PROGRAM.replace("top_k(query, items, 7", "top_k(log1p(query), items, 7"))
    own = shares([batch_of(torch.full((4, 2), x), [[]] * 4) for x in (1.0, -3.0)], 2, None)
    for outcome in outcomes_on_ranks(package, 2, lambda t: list(t.predict(own[t.rank]))):
        with pytest.raises(BatchError, match="the query of `unseen` is nan for row 5 of"):
            outcome.result()


@pytest.mark.slow
def test_a_million_rows_on_two_ranks_are_ranked_where_they_lie(monkeypatch):
    random = torch.Generator().manual_seed(0)
    rows, queries = (torch.randn(n, 8, generator=random) for n in (10**6, 32))
    cosines = queries.double() @ torch.nn.functional.normalize(rows.double()).T
    best = cosines.topk(9).indices
    moved = []

    def counted(collective):
        def call(network, sent, *others, **options):
            moved.append(sent.nbytes)
            return collective(network, sent, *others, **options)

        return call

    for name in ("exchange", "all_gather", "all_reduce"):
        monkeypatch.setattr(Network, name, counted(getattr(Network, name)))
    package = build(PROGRAM, ROWS=10**6, DIM=8, shard="rows")
    found = predict(package, 2, {"items.weight": rows}, [batch_of(queries, best[:, :2].tolist())])
    assert found["best"].equal(best[:, :3]) and found["unseen"].equal(best[:, 2:])
    assert 0 < sum(moved) < rows.nbytes / 100
