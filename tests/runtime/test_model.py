"""A `ShardedModel` computes, saves and loads with no pipeline."""

import pytest
import torch

from nestc_runtime.checkpoints import loading
from nestc_runtime.devices import CpuDevice
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.sharded import ShardedModel
from tests.support.ranks import build, hostile, on_ranks

PROGRAM = """
pipeline alone
input user : id
input seen : ids(max = 3)
input label : float
table users (rows = dynamic, dim = 4)
table items (rows = 50, dim = 4, store = device)
graph { logit = linear(concat(users[user], mean(items[seen]), items[last(seen)]), 1) }
loss bce(logit, label)
output score = logit
"""


def batch(seed):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (6,), generator=random)
    seen = torch.randint(50, (int(lengths.sum()),), generator=random)
    users = torch.randint(-9, 9, (6,), generator=random)
    return {"user": users, "seen": (seen, lengths), "label": (users > 0).float()}


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_named_pass_gives_what_the_pipeline_gives(ranks):
    def body(trainer):
        list(trainer.train([batch(trainer.rank), batch(7)]))
        (expected,) = trainer.predict([batch(9 + trainer.rank)])
        torch.testing.assert_close(trainer._model.run("predict", batch(9 + trainer.rank)), expected)

    on_ranks(build(PROGRAM), ranks, body, device=hostile())


def test_a_model_with_no_trainer_loads_a_checkpoint(tmp_path):
    package = build(PROGRAM)
    with package.Trainer(seed=3, device="cpu") as trainer:
        list(trainer.train([batch(0), batch(1)]))
        trainer.save(tmp_path)
        (expected,) = trainer.predict([batch(2)])
    model = ShardedModel(LoadedPackage.of(package, "host"), CpuDevice(), Network(), seed=0)
    loading.load(model, tmp_path, weights_only=False)
    assert (model.steps, model.seed) == (2, 3)
    torch.testing.assert_close(model.run("predict", batch(2)), expected)
