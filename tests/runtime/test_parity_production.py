"""Masks, weights, gates, derived ids, shared layers and in-batch negatives, against plain torch."""

import pytest
import torch

from nestc_runtime.devices import VirtualDevice
from tests.support import production, reference
from tests.support.marks import slow_after
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import Reference, assert_same_state, split, state_of

pytestmark = pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")


def batches():
    """`label` is a mask. It empties the first rank or micro-batch, then all but those, then all."""
    found = reference.global_batches(5, samples=19)
    found[1]["label"][:12] = found[2]["label"][4:] = found[3]["label"][:] = 0
    found[2]["label"][0] = 1
    return found


BATCHES = batches()
# Each rank's samples, the optimizers, and the schedule. No share splits a group of 4.
RUNS = [
    ([12, 7], {}, {"lookahead": 2, "micro_batches": 2}),
    ([19], {"l2": 0.1, "clip_norm": 0.5}, {"micro_batches": 4, "cluster": "keys"}),
    ([4, 0, 15], {"sparse": "ftrl"}, {"micro_batches": 3, "fuse": "true"}),
    ([8, 8, 3], {"sparse": "adam", "dense": "adam", "l2": 0.1}, {"balance": "tokens"}),
    ([12, 7], {"sparse": "rowwise_adagrad", "l2": 0.1}, {"lookahead": 0, "shard": "replicated"}),
]


def assert_as_plain_torch(sizes, optimizers, schedule, device, steps=None):
    def body(trainer):
        first, own = trainer.state_dict(), [split(x, sizes)[trainer.rank] for x in BATCHES[:steps]]
        losses = [float(step.loss) for step in trainer.train(own)]
        return first, losses, state_of(trainer), list(trainer.predict(own[:1]))

    package = build(reference.program(model=production.MODEL, **optimizers), **schedule)
    first, losses, last, (outputs,) = on_ranks(package, len(sizes), body, device=device)[0]
    plain = Reference(first, model=production.Model, **optimizers)
    assert losses == pytest.approx(plain.train(BATCHES[:steps]), abs=1e-5)
    assert_same_state(last, plain.state())
    torch.testing.assert_close(outputs["logit"][:, 0], plain.model(BATCHES[0])[0][: sizes[0]])


@pytest.mark.parametrize(("sizes", "optimizers", "schedule"), slow_after(1, RUNS), ids=str)
def test_every_addition_equals_plain_torch(sizes, optimizers, schedule):
    assert_as_plain_torch(sizes, optimizers, schedule, hostile())


@pytest.mark.slow
def test_fused_on_the_host():
    assert_as_plain_torch(*RUNS[2], lambda: "cpu")


@pytest.mark.slow
def test_fused_in_triton():
    pytest.importorskip("triton")
    assert_as_plain_torch([19], {}, {"fuse": "true"}, VirtualDevice, steps=1)


SHARING = f"""{reference.MODEL.partition("graph {")[0]}
graph {{
  past   = items[history]
  first  = transformer(past, heads = 2)
  normed = batch_norm(mean(transformer(first, like = first)), group = 4)
  both   = batch_norm(items[item], like = normed) + normed
  tower  = module("tests.support.user_modules:Tower", both, past, out = 6, widths = [12, 6])
  state  = module("tests.support.user_modules:Tower", tower, first, like = tower)
}}
loss sampled_softmax(state, items, item, negatives = 4, temperature = 1, mask = label)
train {{ sparse = sgd(lr = 0.1), dense = sgd(lr = 0.01) }}
"""


@pytest.mark.slow
def test_shared_blocks_norms_and_modules_have_one_set_of_weights_on_any_ranks():
    def trained(sizes, **schedule):
        def body(trainer):
            steps = trainer.train(split(batch, sizes)[trainer.rank] for batch in BATCHES)
            return [float(step.loss) for step in steps], trainer.state_dict()

        return on_ranks(build(SHARING, **schedule), len(sizes), body)[0]

    (losses, alone), (_, spread) = trained([19]), trained([12, 7], micro_batches=2)
    assert [loss == 0 for loss in losses] == [False, False, False, True, False]
    assert {name.partition(".")[0] for name in alone} == {
        *reference.ROWS,
        "first",
        "normed",
        "tower",
    }
    assert_same_state(spread, alone)


DECAY = """
pipeline decay
input id : id
table other (rows = 5, dim = 64, dtype = bf16, rounding = stochastic)
table rows  (rows = 7, dim = 64, init = constant(1), dtype = bf16, rounding = stochastic)
const LR = 0.0005
loss mse(rows[id], 0, weight = 64 * 6)
train { sparse = sgd(lr = LR) }
"""


def decayed(steps, ranks=1, seed=0, text=DECAY, device=lambda: "cpu", **settings):
    """Each of 6 rows loses 2 * LR of itself a step."""
    shares = reference.shares([{"id": torch.arange(1, 7)}] * steps, ranks)

    def body(trainer):
        list(trainer.train(shares[trainer.rank]))
        return trainer.state_dict()["rows.weight"][-6:].float()

    return on_ranks(build(text, **settings), ranks, body, seed, device)[0]


@pytest.mark.slow
def test_stochastic_rounding_follows_updates_that_nearest_loses():
    assert decayed(200).mean() == pytest.approx(0.999**200, abs=0.004)
    assert (decayed(10, text=DECAY.replace("stochastic", "nearest")) == 1).all()


@pytest.mark.slow
def test_stochastic_rounding_depends_only_on_the_seed_the_step_the_id_and_the_column():
    pytest.importorskip("triton")
    expected = decayed(4, LR=2**-11)
    assert len(expected.unique(dim=0)) == 6
    assert not torch.equal(decayed(4, LR=2**-11, seed=1), expected)
    for ranks, settings in [
        (3, {"shard": "rows", "micro_batches": 2, "device": hostile()}),
        (2, {"shard": "table", "lookahead": 0}),
        (2, {"shard": "replicated"}),
        (2, {"text": DECAY.replace("stochastic)", "stochastic, store = memory)")}),
        (1, {"device": VirtualDevice}),
        (2, {"text": DECAY.replace("rows = 7", "rows = dynamic")}),
    ]:
        assert torch.equal(decayed(4, ranks, LR=2**-11, **settings), expected), settings
