"""Stacks of causal layers over a list's tokens, which lie end to end with no padding."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nestc_runtime.dense.dropout import Dropout
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.sequences.attention import Timeline, attend
from nestc_runtime.spec import GAP_BUCKETS

_EPS = 1e-6
_BIAS_STD = 0.02


@dataclass(frozen=True)
class _Shape:
    width: int
    heads: int
    hidden: int
    longest: int
    timed: bool


class _Layer(nn.Module):
    def __init__(self, shape: _Shape, dropouts: tuple[Dropout, Dropout], relative: bool) -> None:
        super().__init__()
        self.heads = shape.heads
        self.dropout, self.feed_dropout = dropouts
        self.by_distance = _normal(shape.longest, std=_BIAS_STD) if relative else None
        self.by_gap = _normal(GAP_BUCKETS, std=_BIAS_STD) if shape.timed else None

    def by_head(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        """Splits `[tokens, count * width]` into that many of `[tokens, heads, dim]`."""
        return torch.unflatten(x, 1, (count, self.heads, -1)).unbind(1)


class _HSTULayer(_Layer):
    def __init__(self, shape: _Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts, relative=True)
        self.uvqk = nn.Linear(shape.width, 4 * shape.width)
        self.out = nn.Linear(shape.width, shape.width)

    def forward(self, x: Tensor, batch: MicroBatch, timeline: Timeline) -> Tensor:
        u, v, q, k = self.by_head(functional.silu(self.uvqk(_layer_norm(x))), 4)
        mixed = attend("hstu", q, k, v, timeline, self.by_distance, self.by_gap)
        gated = _layer_norm(mixed) * u.flatten(1)
        return x.add(self.out(self.dropout(gated, batch, timeline.lists)))


class _FuXiLayer(_Layer):
    def __init__(self, shape: _Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts, relative=True)
        width, self.channels = shape.width, 3 if shape.timed else 2
        self.uvqk = nn.Linear(width, (self.channels + 3) * width)
        self.out = nn.Linear(self.channels * width, width)
        self.gate = nn.Linear(width, shape.hidden, bias=False)
        self.up = nn.Linear(width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, width, bias=False)

    def forward(self, x: Tensor, batch: MicroBatch, timeline: Timeline) -> Tensor:
        width = x.shape[1]
        u, vqk = functional.silu(self.uvqk(_rms_norm(x))).split(
            [self.channels * width, 3 * width], dim=1
        )
        v, q, k = self.by_head(vqk, 3)
        mixed = attend("fuxi", q, k, v, timeline, self.by_distance, self.by_gap)
        x = x.add(self.out(self.dropout(_rms_norm(mixed) * u, batch, timeline.lists)))
        normed = _rms_norm(x)
        fed = functional.silu(self.gate(normed)) * self.up(normed)
        return x.add(self.down(self.feed_dropout(fed, batch, timeline.lists)))


class _TransformerLayer(_Layer):
    def __init__(self, shape: _Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts, relative=False)
        width = shape.width
        self.norm, self.feed_norm = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        # A bias on the keys would change no softmax, and its gradient would be rounding alone.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)

    def forward(self, x: Tensor, batch: MicroBatch, timeline: Timeline) -> Tensor:
        q, k, v = self.by_head(self.qkv(self.norm(x)), 3)
        mixed = attend("softmax", q, k, v, timeline, self.by_distance, self.by_gap)
        x = x.add(self.dropout(self.out(mixed), batch, timeline.lists))
        fed = self.down(self.up(self.feed_norm(x)).relu_())
        return x.add(self.feed_dropout(fed, batch, timeline.lists))


class _Stack(nn.Module):
    """Layers over the input times the root of its width, plus a learnt position."""

    layer: ClassVar[type[_HSTULayer | _FuXiLayer | _TransformerLayer]]

    def __init__(
        self,
        width: int,
        seed: int,
        name: str,
        *,
        longest: int,
        layers: int,
        heads: int,
        dropout: float,
        hidden: int | None = None,
        timed: bool = False,
    ) -> None:
        super().__init__()
        shape = _Shape(width, heads, hidden or width, longest, timed)

        def dropouts(number: int) -> tuple[Dropout, Dropout]:
            stem = f"{name}.layers.{number}"
            return Dropout(dropout, seed, stem), Dropout(dropout, seed, f"{stem}.feed")

        self.positions = _normal(longest, width, std=width**-0.5)
        self.layers = nn.ModuleList(self.layer(shape, dropouts(n)) for n in range(layers))

    def forward(
        self, x: Tensor, batch: MicroBatch, lists: Lists, times: Tensor | None = None
    ) -> Tensor:
        timeline = Timeline(lists, len(self.positions), times, batch.attention)
        x = functional.embedding(lists.positions, self.positions).add(x, alpha=x.shape[1] ** 0.5)
        for layer in self.layers:
            x = layer(x, batch, timeline)
        return x


class HSTU(_Stack):
    """Zhai et al., 2024: pointwise attention, gated, with no feed-forward network."""

    layer = _HSTULayer


class FuXi(_Stack):
    """FuXi-alpha (Ye et al., 2025): content, position and time each attend in a channel."""

    layer = _FuXiLayer


class Transformer(_Stack):
    """SASRec (Kang and McAuley, 2018): softmax attention, with a norm before each sublayer."""

    layer = _TransformerLayer


def _normal(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


def _layer_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], eps=_EPS)


def _rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, [x.shape[1]], eps=_EPS)
