"""The graph's statements appear by name in torch's profiler, which changes no result."""

import sys
from contextlib import nullcontext

import pytest
import torch

from tests.support.ranks import build, on_ranks

PROGRAM = """
pipeline profiled
input user  : id
input label : float
table users (rows = 9, dim = 4)
graph {
  hidden = relu(linear(users[user], 8))
  logit  = linear(hidden, 1)
}
loss bce(logit, label)
output score = sigmoid(logit)
train {
  batch  = 4
  sparse = sgd(lr = 0.1)
  dense  = sgd(lr = 0.1)
}
"""
BATCHES = [{"user": torch.arange(n, n + 4), "label": torch.ones(4)} for n in range(4)]


@pytest.fixture(scope="module")
def package():
    return build(PROGRAM, micro_batches=2)


def trained(package, profiler, ranks=1):
    def body(trainer):
        tracer = sys.gettrace()
        with profiler:
            losses = [step.loss for step in trainer.train(BATCHES)]
            list(trainer.predict(BATCHES[:1]))
        assert sys.gettrace() is tracer
        return losses

    return on_ranks(package, ranks, body)


@pytest.mark.slow
def test_a_statement_is_a_range_around_its_own_operations(package):
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    assert trained(package, profiler) == trained(package, nullcontext())
    inside = {}
    for event in profiler.events():
        inside.setdefault(event.name, set()).update(child.name for child in event.cpu_children)
    assert {"hidden", "logit", "losses", "outputs"} <= inside.keys()
    assert {"aten::linear", "aten::relu_"} <= inside["hidden"]
    assert "aten::relu_" not in inside["logit"]
    assert "aten::sigmoid" in inside["outputs"]


@pytest.mark.slow
def test_ranks_whose_streams_take_turns_train_alike(package):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        profiled = trained(package, nullcontext(), ranks=2)
    assert profiled == trained(package, nullcontext(), ranks=2)
