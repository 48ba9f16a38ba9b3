"""Every kind of table, and all that a trainer does with it, on the Triton kernels and on the CPU.

NESTC_TEST_EFFORT=10 tries ten times as many seeds.
"""

import os
import threading
from functools import cache
from itertools import islice

import pytest
import torch

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from tests.support import reference
from tests.support.ranks import build, on_ranks

interpreter = pytest.importorskip("triton.runtime.interpreter")

# Widths of 3 beside widths of 4 leave rows unaligned, unless every buffer takes care.
PROGRAM = """\
pipeline every_table

input user    : id
input item    : id
input history : ids(max = 3)
input tags    : ids(max = 3)
input label   : float

table users  (rows = dynamic, dim = 3, init = normal(std = 0.5), evict_after = 1)
table items  (rows = 12, dim = 4, init = normal(std = 0.5), store = disk)
table topics (rows = 12, dim = 3, init = normal(std = 0.5), send = sums, shard = rows)
table shops  (rows = 12, dim = 4, init = normal(std = 0.5), shard = replicated, store = device)
table brands (rows = 12, dim = 4, init = normal(std = 0.5), shard = table, dtype = bf16)
table words  (rows = 12, dim = 3, init = normal(std = 0.5), frozen, dtype = fp16, store = device)

graph {
  seen  = mean(mlp(items[history] * shops[item], [3, 3]))
  pairs = dot_interaction(users[user], sum(topics[tags]), words[item], seen)
  logit = mlp(concat(pairs, sum(brands[tags])), [5, 1])
}

loss bce(logit, label)
metric logloss = logloss(logit, label)
output click = sigmoid(logit)

train { batch = 6, sparse = rowwise_adagrad(lr = 0.1, eps = 0.01), dense = adam(eps = 0.01) }
"""
SCHEDULES = [
    (1, {"lookahead": 2, "micro_batches": 1, "fuse": "true"}),
    (2, {"micro_batches": 2, "early_rows": "true", "fuse": "true"}),
    (2, {"micro_batches": 1, "groups": 2, "fuse": "false", "clip_norm": 0.1}),
]
RUNS = len(SCHEDULES) * int(os.environ.get("NESTC_TEST_EFFORT", "1"))


@cache
def package(case):
    return build(PROGRAM, **SCHEDULES[case][1])


@pytest.fixture
def variants(monkeypatch):
    """By rank's thread: each launch so far, as the key by which Triton finds its compiled code."""
    found, run = {}, interpreter.InterpretedFunction.run

    def key(value, is_specialized):
        if torch.is_tensor(value):
            return value.dtype, is_specialized and value.data_ptr() % 16 == 0
        return value if is_specialized and isinstance(value, int) else type(value)

    def noted(kernel, *arguments, **keywords):
        plain = kernel.kwargs["do_not_specialize"] or ()
        keys = (key(x, n not in plain) for n, x in zip(kernel.arg_names, arguments, strict=True))
        found.setdefault(threading.get_ident(), set()).add((kernel.__name__, *keys))
        return run(kernel, *arguments, **keywords)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", noted)
    return lambda: set(found.get(threading.get_ident(), ()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(RUNS))
def test_virtual_equals_the_cpu_and_compiles_nothing_in_mid_run(seed, variants, tmp_path):
    case = seed % len(SCHEDULES)
    ranks, late = SCHEDULES[case][0], set()

    def use(trainer):
        warmed_up, checked = variants(), trainer._model.device.blocking
        batches = list(islice(GeneratedData(trainer.spec, Share(6, 0, 1, 1), seed).batches(), 4))
        *first, last = reference.shares(batches, ranks, seed)[trainer.rank]
        losses = [step.loss for step in trainer.train(first)]
        with checked():
            trainer.save(tmp_path)
            trainer.load(tmp_path)
        losses += [step.loss for step in trainer.train([last])]
        results = losses, trainer.evaluate([last]), list(trainer.predict([last]))
        late.update(variants() - warmed_up)
        with checked():
            return results, reference.state_of(trainer)

    found, expected = (
        on_ranks(package(case), ranks, use, seed, lambda name=name: name)
        for name in ("virtual", "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert not late
