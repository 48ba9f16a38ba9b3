"""The speed workloads equal plain PyTorch under the plan and sharding that the compiler gives them.

Tables are cut down, and the optimizer is SGD: row-wise Adagrad magnifies float32's rounding.
"""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from benchmarks import workloads
from nestc.cluster import read_cluster
from nestc.compiler import plan_for
from nestc.search import settings_for
from nestc_dsl import parse
from nestc_runtime.plan import format_plan
from tests.support.ranks import build, on_ranks

PROGRAMS = Path(__file__).parents[2] / "benchmarks" / "programs"
ROWS, RANKS, STEPS, LR = 3001, 2, 3, 0.05


def mlp(weights, name, x):
    layers = [key[: -len("weight")] for key in weights if re.fullmatch(rf"{name}\..*weight", key)]
    for number, layer in enumerate(layers):
        x = functional.linear(
            x.relu() if number else x, weights[f"{layer}weight"], weights[f"{layer}bias"]
        )
    return x


def sequence_logits(weights, batch):
    (history, lengths), items = batch["history"], weights["items.weight"]
    samples = torch.repeat_interleave(lengths)
    tokens = mlp(weights, "tokens", items[history] * items[batch["candidate"]][samples]).relu()
    sums = torch.zeros(len(lengths), 64).index_add(0, samples, tokens)
    return mlp(weights, "logit", sums / lengths[:, None])


def dlrm_logits(weights, batch):
    vectors = [mlp(weights, "bottom", batch["counts"]).relu()]
    for field in range(1, 27):
        ids = batch[f"c{field}"]
        ids = (ids[0] if isinstance(ids, tuple) else ids).view(len(batch["label"]), -1)
        vectors.append(functional.embedding_bag(ids, weights[f"t{field}.weight"], mode="sum"))
    stack, (first, second) = torch.stack(vectors, 1), torch.triu_indices(27, 27, 1)
    pairs = (stack @ stack.mT)[:, first, second]
    return mlp(weights, "logit", torch.cat([vectors[0], pairs], 1))


def folded(column):
    if isinstance(column, tuple):
        return folded(column[0]), column[1]
    return column if column.is_floating_point() else column % ROWS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequence", "onehot", "multihot"])
def test_a_workload_equals_plain_pytorch(name, tmp_path):
    text = (PROGRAMS / f"{name}.nest").read_text()
    cluster = read_cluster(PROGRAMS.parent / "clusters" / "1gbit.toml")
    (way,) = {choice.way for choice in settings_for(parse(text), cluster).sharding.values()}
    (tmp_path / "own.plan").write_text(format_plan(plan_for(parse(text), cluster)))
    small = re.sub(r"rows = [\d_]+", f"rows = {ROWS}, init = normal(std = 0.2)", text)
    package = build(small, tmp_path / "own.plan", sparse=f"sgd(lr = {LR})", **way._asdict())
    shares = [
        [{k: folded(v) for k, v in batch.items()} for batch in workloads.batches(name, STEPS, rank)]
        for rank in range(RANKS)
    ]

    def train(trainer):
        first = trainer.state_dict()
        list(trainer.train(shares[trainer.rank]))
        return first, trainer.state_dict()

    first, last = on_ranks(package, RANKS, train)[0]
    weights = {key: value.clone().requires_grad_() for key, value in first.items()}
    optimizer = torch.optim.SGD(weights.values(), LR)
    logits = sequence_logits if name == "sequence" else dlrm_logits
    for step in zip(*shares, strict=True):
        optimizer.zero_grad()
        found = torch.cat([logits(weights, batch)[:, 0] for batch in step])
        labels = torch.cat([batch["label"] for batch in step])
        functional.binary_cross_entropy_with_logits(found, labels).backward()
        optimizer.step()
    for key, weight in weights.items():  # against the update, as that of a row is below 1e-5
        update = (weight - first[key]).detach()
        assert (last[key] - weight).norm() < 0.02 * update.norm(), key
        torch.testing.assert_close(last[key], weight, rtol=0, atol=1e-5)
