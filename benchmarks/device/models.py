"""The models whose steps are timed: each one's program, batches and arithmetic."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.device import plain
from benchmarks.workloads import zipf

PROGRAMS = Path(__file__).parents[1] / "programs"
DISTINCT_BATCHES = 4  # which a run goes round
HSTU = """
pipeline hstu
input history : ids(max = {longest})
table items (rows = {rows}, dim = {dim})
graph {{ state = hstu(items[drop_last(history)], layers = {layers}, heads = {heads}) }}
loss sampled_softmax(state, items, drop_first(history), {negatives}, {temperature})
"""
FULL_HSTU = plain.HstuShape(500_000, dim=1024, layers=8, heads=8, longest=2048, negatives=1024)
TOY_HSTU = plain.HstuShape(20, dim=8, layers=1, heads=2, longest=6, negatives=4)


@dataclass(frozen=True)
class KeyedIds:
    """As much of a KeyedJaggedTensor as nestc reads, so that TorchRec need not be installed."""

    ids: Tensor
    counts: Tensor

    def keys(self) -> list[str]:
        return plain.FIELDS

    def values(self) -> Tensor:
        return self.ids

    def lengths(self) -> Tensor:
        return self.counts


class Model(NamedTuple):
    program: str
    settings: dict[str, object]
    precision: str  # of its matrix products, in every system
    rows: int  # of each table
    batches: list[dict[str, object]]
    flops: float  # of the products in a step, forward and backward, with no padding
    plain: Callable[[], nn.Module]

    def stored_in(self, store: str) -> str:
        return re.sub(r"\(rows =", f"(store = {store}, rows =", self.program)


def model_named(name: str, toy: bool) -> Model:
    if name == "hstu":
        return _hstu(TOY_HSTU if toy else FULL_HSTU, samples=2 if toy else 64)
    bag = 1 if name == "onehot" else 2 if toy else 20
    return _dlrm(name, bag, *((20, 2) if toy else (100_000, 8192)))


def _settings(samples: int) -> dict[str, object]:
    rate = f"lr = {plain.RATE}"
    return {"batch": samples, "sparse": f"rowwise_adagrad({rate})", "dense": f"sgd({rate})"}


def _dlrm(name: str, bag: int, rows: int, samples: int) -> Model:
    random, lists = np.random.default_rng(0), len(plain.FIELDS) * samples
    batches = [
        {
            "counts": torch.from_numpy(random.random((samples, 13), np.float32)),
            "ids": KeyedIds(zipf(random, rows, lists * bag), torch.full((lists,), bag)),
            "label": torch.from_numpy(random.integers(0, 2, samples)).float(),
        }
        for _ in range(DISTINCT_BATCHES)
    ]
    program = re.sub(r"rows = [\d_]+", f"rows = {rows}", (PROGRAMS / f"{name}.nest").read_text())
    weights = sum(a * b for widths in (plain.BOTTOM, plain.TOP) for a, b in pairwise(widths))
    flops = 6 * samples * (weights + plain.PAIRS * plain.DIM)
    settings = _settings(samples) | {"tf32": "true"}
    return Model(program, settings, "tf32", rows, batches, flops, lambda: plain.Dlrm(rows))


def _hstu(shape: plain.HstuShape, samples: int) -> Model:
    """Lengths are log-normal, with sigma 1 and a median of a quarter of the longest."""
    random = np.random.default_rng(0)
    drawn = random.lognormal(np.log(shape.longest / 4), 1, (DISTINCT_BATCHES, samples))
    lengths = torch.from_numpy(drawn).long().clamp(2, shape.longest)
    batches = [{"history": (zipf(random, shape.rows, int(each.sum())), each)} for each in lengths]
    tokens, dim = (lengths - 1).double(), shape.dim
    layer = 5 * dim * dim * tokens + dim * tokens * (tokens + 1)  # a token attends to those before
    products = shape.layers * layer + (shape.negatives + 1) * dim * tokens
    program = HSTU.format(**shape._asdict(), temperature=plain.TEMPERATURE)
    flops = 6 * float(products.sum()) / DISTINCT_BATCHES
    settings = _settings(samples) | {"autocast": "true"}
    return Model(program, settings, "bf16", shape.rows, batches, flops, lambda: plain.Hstu(shape))
