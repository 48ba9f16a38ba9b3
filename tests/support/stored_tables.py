"""One small program for the tests of table storage, so that they share their kernels."""

import torch

from tests.support.ranks import build

DIM = 4
PROGRAM = """\
pipeline stored
input keys  : ids(max = 2000)
input label : float
table t ({table})
graph {{ pooled = sum(t[keys]); logit = dot(pooled, pooled) }}
loss   mse(logit, label)
metric logloss = logloss(logit, label)
output pooled = pooled
train {{ sparse = adagrad(lr = 0.1, eps = 0.01) }}
"""


def stored(table, init="normal(std = 0.5)", **settings):
    return build(PROGRAM.format(table=f"{table}, dim = {DIM}, init = {init}"), **settings)


def batch_of(*lists):
    """A sample for each list of ids, or each single id."""
    lists = [ids if isinstance(ids, list) else [ids] for ids in lists]
    values = torch.tensor([id for ids in lists for id in ids], dtype=torch.int64)
    lengths = torch.tensor([len(ids) for ids in lists], dtype=torch.int64)
    return {"keys": (values, lengths), "label": torch.zeros(len(lists))}


def rows_of(trainer, *ids):
    """What lookups give now."""
    (predicted,) = trainer.predict([batch_of(*ids)])
    return predicted["pooled"]


def train(trainer, batches):
    return [float(step.loss) for step in trainer.train(batches)]
