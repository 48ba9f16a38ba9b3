"""A small program with every kind of state that a checkpoint must carry, and data for it."""

import importlib

import torch

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share

PROGRAM = """\
pipeline resumable
const ROWS = 50
const DIM = 4
const HIDDEN = 6
const BUCKETS = 11
input user  : id
input seen  : ids(max = 3)
input city  : id(hash = BUCKETS)
input price : float
input click : float
table users  (rows = ROWS, dim = DIM, init = normal(std = 0.5))
table cities (rows = 13, dim = DIM, init = normal(std = 0.5))
graph {
  x      = concat(users[user], sum(users[seen]), cities[city], batch_norm(price, group = 2))
  hidden = dropout(relu(linear(x, HIDDEN)), 0.25)
  logit  = linear(hidden, 1)
}
loss   bce(logit, click)
metric auc = auc(logit, click)
output click = sigmoid(logit)
train {
  batch  = 12
  sparse = adam(lr = 0.1)
  dense  = adam(lr = 0.1)
  lr_schedule = warmup(steps = 10)
}
"""


def spec_of(package):
    return importlib.import_module(".spec", package.__name__).SPEC


def batches(trainer, first, stop):
    """This rank's share of those global batches, which are the same on any number of ranks."""
    spec = trainer.spec
    share = Share(spec.batch, trainer.rank, trainer.world_size, spec.sample_group)
    source = GeneratedData(spec, share, seed=7).batches(start=first)
    return [next(source) for _ in range(first, stop)]


def train(trainer, first, stop):
    return [float(step.loss) for step in trainer.train(batches(trainer, first, stop))]


def everything(trainer):
    steps = {"steps": torch.tensor(trainer.steps)}
    return trainer.state_dict() | trainer.optimizer_state() | steps


def assert_same(found, wanted, tolerance=0.0):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
