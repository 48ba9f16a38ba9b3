"""The three sequence models as plain, padded PyTorch. It imports nothing of nestc.

`weights` are named as a trainer's, for a block in the statement `state` over the table `items`.
"""

import math

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

# 1 + gap at which each time bucket after the first begins: 1.5, 2, 3, 4, 6, 8, ...
GAP_BOUNDS = torch.tensor([2.0**power * step for power in range(63) for step in (1.5, 2)])


def pad(values, lengths):
    """`[samples, longest, ...]`, and which entries are real."""
    padded = pad_sequence(values.split(lengths.tolist()), batch_first=True)
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def states(kind, weights, x, heads, times=None, longest=None):
    """From `[samples, length, width]` to the same."""
    positions, length = weights["state.positions"], x.shape[1]
    x = x * math.sqrt(x.shape[2]) + positions[:length]
    distances = torch.arange(length)[:, None] - torch.arange(length)
    if times is not None:
        gaps = (times[:, :, None] - times[:, None, :]).abs().float()
        buckets = torch.bucketize(1 + gaps, GAP_BOUNDS, right=True)
    for number in range(len({name.split(".")[2] for name in weights if ".layers." in name})):
        prefix = f"state.layers.{number}."
        w = {name.removeprefix(prefix): value for name, value in weights.items()}
        biases = [w["by_distance"][distances.clamp(min=0)][None]] if "by_distance" in w else []
        biases += [] if times is None else [w["by_gap"][buckets]]
        x = LAYERS[kind](w, x, heads, biases, distances >= 0, longest or len(positions))
    return x


def loss(kind, weights, batch, negatives, heads, temperature):
    """The mean sampled softmax of each next item, against negatives that all tokens share."""
    ids, real = pad(*batch["history"])
    times = pad(*batch["times"])[0][:, :-1] if "times" in batch else None
    items, real = weights["items.weight"], real[:, 1:]
    state = states(kind, weights, F.embedding(ids[:, :-1], items), heads, times)[real]
    state, targets = F.normalize(state, dim=1), ids[:, 1:][real]
    positive = (state * F.normalize(F.embedding(targets, items), dim=1)).sum(1, keepdim=True)
    negative = state @ F.normalize(F.embedding(negatives, items), dim=1).T
    negative = negative.masked_fill(targets[:, None] == negatives, -math.inf)
    logits = torch.cat([positive, negative], 1) / temperature
    return F.cross_entropy(logits, torch.zeros_like(targets))


def _hstu(w, x, heads, biases, causal, longest):
    u, v, q, k = F.silu(_linear(w, "uvqk", _layer_norm(x))).chunk(4, 2)
    attention = F.silu(_scores(q, k, heads) + sum(biases)[:, None]) / longest * causal
    return x + _linear(w, "out", _layer_norm(_mixed(attention, v)) * u)


def _fuxi(w, x, heads, biases, causal, longest):
    *u, v, q, k = F.silu(_linear(w, "uvqk", _rms_norm(x))).split(x.shape[2], 2)
    content = _mixed(F.silu(_scores(q, k, heads)) / longest * causal, v)
    channels = torch.cat([content, *((bias * causal) @ v for bias in biases)], 2)
    x = x + _linear(w, "out", _rms_norm(channels) * torch.cat(u, 2))
    normed = _rms_norm(x)
    return x + _linear(w, "down", F.silu(_linear(w, "gate", normed)) * _linear(w, "up", normed))


def _transformer(w, x, heads, biases, causal, longest):
    q, k, v = _linear(w, "qkv", _layer_norm(x) * w["norm.weight"] + w["norm.bias"]).chunk(3, 2)
    scores = _scores(q, k, heads) / math.sqrt(x.shape[2] // heads)
    scores = scores + sum(bias[:, None] for bias in biases)
    x = x + _linear(w, "out", _mixed(scores.masked_fill(~causal, -math.inf).softmax(3), v))
    normed = _layer_norm(x) * w["feed_norm.weight"] + w["feed_norm.bias"]
    return x + _linear(w, "down", _linear(w, "up", normed).relu())


LAYERS = {"hstu": _hstu, "fuxi": _fuxi, "transformer": _transformer}


def _scores(q, k, heads):
    return torch.einsum("bihd,bjhd->bhij", q.unflatten(2, (heads, -1)), k.unflatten(2, (heads, -1)))


def _mixed(attention, v):
    by_head = v.unflatten(2, (attention.shape[1], -1))
    return torch.einsum("bhij,bjhd->bihd", attention, by_head).flatten(2)


def _linear(w, name, x):
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _layer_norm(x):
    return F.layer_norm(x, x.shape[2:], eps=1e-6)


def _rms_norm(x):
    return x * (x.square().mean(2, keepdim=True) + 1e-6).rsqrt()
