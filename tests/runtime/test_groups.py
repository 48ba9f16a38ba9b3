"""Four ranks in two groups: each group holds a copy of the tables, and training stays exact."""

import pytest
import torch

from nestc_runtime.plan import Kind
from tests.runtime.test_parity import Run, compare
from tests.support import reference
from tests.support.ranks import build, on_ranks
from tests.support.traffic import watch_traffic

NESTED = {"groups": 2, "lookahead": 2, "micro_batches": 2, "shard": "rows", "send": "rows"}
INSIDE = {(0, 1), (1, 0), (2, 3), (3, 2)}
TWINS = {(0, 2), (2, 0), (1, 3), (3, 1)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "hostile", "sparse"),
    [
        ({"lookahead": 0, "micro_batches": 1}, False, "sgd"),
        ({"early_rows": "true"}, False, "rowwise_adagrad"),
        ({"early_rows": "true", "cluster": "keys"}, True, "adam"),
        ({"shard": "table", "send": "sums"}, True, "adagrad"),
    ],
    ids=str,
)
def test_weights_equal_the_plain_loop(changes, hostile, sparse):
    compare(Run(NESTED | changes, ranks=4, hostile=hostile, seed=len(sparse)), sparse, "adam")


def test_the_norm_counts_each_row_once_however_many_copies_it_has():
    plain = compare(Run(NESTED, ranks=4, seed=1), "rowwise_adagrad", clip_norm=0.1)
    assert min(plain.norms) > 0.1


def test_a_copy_follows_the_rows_that_only_the_other_group_uses():
    """The groups take turns to have all the samples, so each reads what the other trained."""
    batches = reference.global_batches(6)
    steps = [
        reference.split(batch, [0, 0, 6, 6] if step % 2 else [6, 6, 0, 0])
        for step, batch in enumerate(batches)
    ]

    def train(trainer):
        first = trainer.state_dict()
        list(trainer.train(step[trainer.rank] for step in steps))
        (outputs,) = trainer.predict(batches[:1])
        return first, outputs["click"]

    results = on_ranks(build(reference.program("adam"), **NESTED), 4, train)
    plain = reference.Reference(results[0][0], "adam")
    plain.train(batches)
    for _, clicks in results:
        torch.testing.assert_close(clicks, plain.outputs(batches[0])["click"], rtol=0, atol=1e-5)
        assert clicks.equal(results[0][1])


def test_rows_stay_inside_a_group_and_only_merged_gradients_leave_it(monkeypatch):
    sent = watch_traffic(monkeypatch)
    compare(Run(NESTED | {"early_rows": "true"}, ranks=4, hostile=False, uneven=False))

    def links(kind):
        return {(each.source, each.target) for each in sent if each.operation.kind is kind}

    assert links(Kind.EARLY) == links(Kind.ROWS) == links(Kind.GRADIENTS) == INSIDE
    assert links(Kind.MERGE) == TWINS
