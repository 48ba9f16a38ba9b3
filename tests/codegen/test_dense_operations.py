"""Each operation against plain torch, applied to one sample at a time."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from tests.support.dense_graphs import Model
from tests.support.micro_batches import assert_same_with_gradients

HEAD = """
pipeline case
input user : id
input history : ids(max = 9)
input other : ids(max = 9)
input counts : floats(3)
input label : float
table t (rows = 9, dim = 3)
"""
DATA = {
    "user": [1, 2, 1, 0],
    "history": [[3, 4, 3, 8], [], [5], [6, 7]],
    "other": [[0, 1, 2, 0], [], [2], [1, 1]],
    "counts": [[1, 2, 3], [0, 0.5, 9], [4, 1, 1], [2, 7, 5]],
    "label": [1, 0, 0, 1],
}
VALUES = "u = t[user]\n h = t[history]\n o = t[other]\n c = counts"


def model_of(expression, lines="loss mse(y, 0)\noutput y = y"):
    return Model(f"{HEAD}graph {{\n{VALUES}\n y = {expression}\n}}\n{lines}")


def samples(model):
    """`u`, `c` and `label` have one row; `h` and `o` one for each token."""
    table, weights = model.tables["t"], dict(model.dense.named_parameters())
    for user, history, other, counts, label in zip(*DATA.values(), strict=True):
        yield SimpleNamespace(
            u=table[[user]],
            h=table[history],
            o=table[other],
            c=torch.tensor([counts]).float(),
            label=torch.tensor([[label]]).float(),
            user=torch.tensor([user]),
            other=torch.tensor(other, dtype=torch.int64),
            w=weights,
        )


def total(rows):
    return rows.sum(0, keepdim=True)


def mean(rows):
    return total(rows) / max(len(rows), 1)


def largest(rows):
    return rows.amax(0, keepdim=True) if len(rows) else total(rows)


def dot(a, b):
    return (a * b).sum(1, keepdim=True)


def linear(s, x, name="y"):
    return x @ s.w[f"{name}.weight"].T + s.w[f"{name}.bias"]


def cross(s):
    first = s.u * linear(s, s.u, "y.0") + s.u
    return s.u * linear(s, first, "y.1") + first


CASES = {
    "u": lambda s: s.u,
    "h": lambda s: s.h,
    "u + c * label - 2 / (c + 1)": lambda s: s.u + s.c * s.label - 2 / (s.c + 1),
    "u - (c - u) / (label + 0.5) / -4": lambda s: s.u - (s.c - s.u) / (s.label + 0.5) / -4,
    "-(u + c) * -(-u)": lambda s: -(s.u + s.c) * s.u,
    "h * u + label - o": lambda s: s.h * s.u + s.label - s.o,
    "sum(h)": lambda s: total(s.h),
    "mean(h)": lambda s: mean(s.h),
    "last(h)": lambda s: total(s.h[-1:]),
    "sum(h * o)": lambda s: total(s.h * s.o),
    "mean(h * u) + mean(h)": lambda s: mean(s.h * s.u) + mean(s.h),
    "t[last(drop_last(history))]": lambda s: total(s.h[:-1][-1:]),
    "mean(t[drop_first(history)])": lambda s: mean(s.h[1:]),
    "drop_first(h) * t[drop_last(history)]": lambda s: s.h[1:] * s.h[:-1],
    "drop_last(drop_first(h)) + u": lambda s: s.h[1:-1] + s.u,
    "concat(u, label, c)": lambda s: torch.cat([s.u, s.label, s.c], 1),
    "concat(u, h)": lambda s: torch.cat([s.u.expand_as(s.h), s.h], 1),
    "dot(h, u)": lambda s: dot(s.h, s.u),
    "dot_interaction(h, o, u)": lambda s: torch.cat(
        [dot(s.h, s.o), dot(s.h, s.u), dot(s.o, s.u)], 1
    ),
    "fm(u, c, sum(h))": lambda s: dot(s.u, s.c) + dot(s.u + s.c, total(s.h)),
    "relu(u) + u": lambda s: s.u.relu() + s.u,
    "relu(u - 1) * relu(u * u) + relu(-u)": lambda s: (s.u - 1).relu() * s.u**2 + (-s.u).relu(),
    "relu(1 / u) + relu(c / u)": lambda s: (1 / s.u).relu() + (s.c / s.u).relu(),
    "relu(concat(u)) + u": lambda s: s.u.relu() + s.u,
    "relu(tanh(h))": lambda s: s.h.tanh().relu(),
    "sigmoid(h)": lambda s: s.h.sigmoid(),
    "gelu(u) + silu(u) * log1p(c)": lambda s: F.gelu(s.u) + F.silu(s.u) * s.c.log1p(),
    "exp(u) + log(c + 1) * sqrt(c)": lambda s: s.u.exp() + s.c.log1p() * s.c.sqrt(),
    "abs(h) - softplus(h) * normalize(h)": lambda s: s.h.abs() - F.softplus(s.h) * F.normalize(s.h),
    "clamp(u, -0.5, 0.5) + clamp(u, max = 0)": lambda s: s.u.clamp(-0.5, 0.5) + s.u.clamp(max=0),
    "u * stop_gradient(u)": lambda s: s.u * s.u.detach(),
    "u * (c < 2) + (c <= 2) - 3 * (2 < c) + 5 * (c >= label)": lambda s: (
        s.u * (s.c < 2) + (s.c <= 2) - 3 * (s.c > 2) + 5 * (s.c >= s.label)
    ),
    "u * (user == 1) + (1 <= user) + (2 > 1)": lambda s: s.u * (s.user == 1) + (s.user >= 1) + 1,
    "h * (other != user)": lambda s: s.h * (s.other != s.user)[:, None],
    "u * (last(other) == 0) + (last(other) != 2)": lambda s: (
        s.u * (s.other[-1:].tolist() == [0]) + (s.other[-1:].tolist() != [2])
    ),
    "h * (other >= last(drop_first(other)))": lambda s: (
        s.h * (s.other >= s.other[-1:])[:, None] * (len(s.other) > 1)
    ),
    "where(h > 0, h, u) * where(label, 2, 3)": lambda s: s.h.where(s.h > 0, s.u) * (3 - s.label),
    "where(0, u, c) + where(c - 1, 1, u)": lambda s: s.c + s.u.where(s.c == 1, 1),
    "relu(slice(h, 1, 3)) * slice(u, 0, 1)": lambda s: s.h[:, 1:].relu() * s.u[:, :1],
    "softmax(h)": lambda s: s.h.softmax(1),
    "softmax(h * 50, over = tokens)": lambda s: (s.h * 50).softmax(0),
    "max(h) + max(relu(o) * u)": lambda s: largest(s.h) + largest(s.o.relu() * s.u),
    "u * length(history) + length(drop_last(h))": lambda s: s.u * len(s.h) + len(s.h[:-1]),
    "linear(u, 2) * linear(h, like = y)": lambda s: linear(s, s.u) * linear(s, s.h),
    "dropout(h, 0)": lambda s: s.h,
    "relu(layer_norm(h, eps = 0.1))": lambda s: F.layer_norm(
        s.h, [3], s.w["y.weight"], s.w["y.bias"], 0.1
    ).relu(),
    "relu(linear(h, 5))": lambda s: linear(s, s.h).relu(),
    "mlp(h, [4, 2])": lambda s: linear(s, linear(s, s.h, "y.0").relu(), "y.1"),
    "relu(cross(u, layers = 2))": lambda s: cross(s).relu(),
    'module("tests.support.user_modules:Tower", u, h, out = 2, widths = [6, 2], scale = 3)': (
        lambda s: 3 * linear(s, torch.cat([s.u, total(s.h)], 1), "y.out")
    ),
    'module("tests.support.user_modules:Doubled", h, out = 3, per = token) + h': lambda s: 3 * s.h,
    " - ".join(["sigmoid(u * c)"] * 40): lambda s: -38 * (s.u * s.c).sigmoid(),
}
LOSSES = {
    "bce(dot(u, c), label)": lambda s: F.softplus(dot(s.u, s.c)) - dot(s.u, s.c) * s.label,
    "bce(h, 1)": lambda s: F.softplus(-s.h).mean(1),
    "mse(h, u, weight = 7)": lambda s: (s.h - s.u).square().mean(1),
    "mse(h, u, sample_weight = dot(u, c))": lambda s: (s.h - s.u).square().mean(1) * dot(s.u, s.c),
    "bce(h, 1, sample_weight = other > 0)": lambda s: F.softplus(-s.h).mean(1) * (s.other > 0),
    "average(abs(h), sample_weight = 2)": lambda s: 2 * s.h.abs().mean(1),
    "cross_entropy(u, user, sample_weight = label)": lambda s: (
        -s.u.log_softmax(1)[0, s.user] * s.label
    ),
    "mse(u, log(label + 0 * c), mask = label)": lambda s: s.u.square().mean(1) * s.label,
    "average(h + log(label), mask = label, sample_weight = 1 / label)": lambda s: (
        s.h.mean(1) * s.label
    ),
    "cross_entropy(h, other, mask = other != 1)": lambda s: (
        F.cross_entropy(s.h, s.other, reduction="none") * (s.other != 1)
    ),
    "cross_entropy(u, user)": lambda s: -s.u.log_softmax(1)[0, s.user],
    "cross_entropy(u, last(other))": lambda s: -s.u.log_softmax(1)[0, s.other[-1:]],
    "cross_entropy(drop_last(h), drop_first(other))": lambda s: (
        -s.h[:-1].log_softmax(1).gather(1, s.other[1:, None])
    ),
}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("expression", CASES, ids=lambda text: text[:50])
def test_operation(expression):
    model = model_of(expression)
    expected = [CASES[expression](sample) for sample in samples(model)]
    found = model.outputs(DATA)["y"]
    if isinstance(found, tuple):
        found, lengths = found
        assert lengths.tolist() == list(map(len, expected))
    assert_same_with_gradients(found, torch.cat(expected), model.leaves(), **CLOSE)


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_is_an_unweighted_sum(loss):
    model = model_of("u", f"loss {loss}")
    expected = sum(LOSSES[loss](sample).sum() for sample in samples(model))
    assert_same_with_gradients(*model.losses(DATA), expected, model.leaves(), **CLOSE)


def test_a_metrics_arguments_have_one_shape():
    model = model_of("dot(h, u)", "loss mse(y, 0)\nmetric quality = auc(y, label)")
    logits, labels, *_ = model.metrics(DATA)["quality"]
    torch.testing.assert_close(logits, torch.cat([dot(s.h, s.u) for s in samples(model)]))
    assert labels.tolist() == [[1], [1], [1], [1], [0], [1], [1]]


def test_batch_norm_works_on_runs():
    model = model_of("batch_norm(u * c, group = 2, eps = 0.01)")
    runs = torch.cat([s.u * s.c for s in samples(model)]).split(2)
    expected = torch.cat([F.batch_norm(run, None, None, training=True, eps=0.01) for run in runs])
    assert_same_with_gradients(model.outputs(DATA)["y"], expected, [model.tables["t"]], **CLOSE)


def test_each_dropout_has_its_own_mask_until_evaluation():
    model = model_of("dropout(h, 0.5) - dropout(h, 0.5)")
    assert model.outputs(DATA)["y"][0].any()
    model.dense.eval()
    assert not model.outputs(DATA)["y"][0].any()


def test_relu_leaves_a_value_that_is_read_again():
    model = model_of("linear(u, 8)", "loss mse(y, 0)\noutput a = relu(y)\noutput b = y")
    assert model.outputs(DATA)["b"].min() < 0


EVERYTHING = (Path(__file__).parent / "everything.nest").read_text()
MORE = {**DATA, "actions": DATA["other"], "genre": [3, 0, 1, 1]}


def test_no_split_or_order_changes_a_loss_or_its_gradients():
    model = Model(EVERYTHING)
    whole, *parts = (torch.stack(model.losses(MORE, p)) for p in ([0, 1, 2, 3], [3, 2], [1, 0]))
    assert_same_with_gradients(sum(parts), whole, model.leaves(), **CLOSE)


def test_a_micro_batch_with_no_token_has_finite_gradients():
    model = Model(EVERYTHING)
    sum(model.losses(MORE, [1])).backward()
    assert all(weight.grad.isfinite().all() for weight in model.dense.parameters())
