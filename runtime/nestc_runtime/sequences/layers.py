"""One layer of each sequence block, in two halves: before its attention, and after it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nestc_runtime.dense.dropout import Dropout
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.sequences.attention import Attention, Kind
from nestc_runtime.spec import GAP_BUCKETS

_EPS = 1e-6
_BIAS_STD = 0.02


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    hidden: int
    longest: int
    positions: int  # `longest`, and one more if a candidate may follow the longest history
    timed: bool


class Projected(NamedTuple):
    """`q`, `k` and `v` are `[tokens, heads, dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor  # what the second half needs of the first


class Layer(nn.Module, ABC):
    """Both halves treat each token alone. Only attention looks at other tokens."""

    kind: ClassVar[Kind]

    def __init__(self, shape: Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__()
        self.heads, self.longest = shape.heads, shape.longest
        self.dropout, self.feed_dropout = dropouts
        relative = self.kind != "softmax"
        self.by_distance = normal(shape.positions, std=_BIAS_STD) if relative else None
        self.by_gap = normal(GAP_BUCKETS, std=_BIAS_STD) if shape.timed else None

    @property
    def attention(self) -> Attention:
        return Attention(self.kind, self.longest, self.by_distance, self.by_gap)

    @abstractmethod
    def project(self, x: Tensor) -> Projected: ...

    @abstractmethod
    def finish(
        self, x: Tensor, gate: Tensor, mixed: Tensor, batch: MicroBatch, lists: Lists | None
    ) -> Tensor:
        """The layer's result, given that of attention. `lists` places the tokens for dropout."""

    def by_head(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        """Splits `[tokens, count * width]` into that many of `[tokens, heads, dim]`."""
        return torch.unflatten(x, 1, (count, self.heads, -1)).unbind(1)


class HSTULayer(Layer):
    kind = "hstu"

    def __init__(self, shape: Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts)
        self.uvqk = nn.Linear(shape.width, 4 * shape.width)
        self.out = nn.Linear(shape.width, shape.width)

    def project(self, x: Tensor) -> Projected:
        u, v, q, k = self.by_head(functional.silu(self.uvqk(_layer_norm(x))), 4)
        return Projected(q, k, v, u)

    def finish(
        self, x: Tensor, gate: Tensor, mixed: Tensor, batch: MicroBatch, lists: Lists | None
    ) -> Tensor:
        return torch.add(
            x, self.out(self.dropout(_layer_norm(mixed) * gate.flatten(1), batch, lists))
        )


class FuXiLayer(Layer):
    kind = "fuxi"

    def __init__(self, shape: Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts)
        width, self.channels = shape.width, 3 if shape.timed else 2
        self.uvqk = nn.Linear(width, (self.channels + 3) * width)
        self.out = nn.Linear(self.channels * width, width)
        self.gate = nn.Linear(width, shape.hidden, bias=False)
        self.up = nn.Linear(width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, width, bias=False)

    def project(self, x: Tensor) -> Projected:
        width = x.shape[1]
        u, vqk = functional.silu(self.uvqk(_rms_norm(x))).split(
            [self.channels * width, 3 * width], dim=1
        )
        v, q, k = self.by_head(vqk, 3)
        return Projected(q, k, v, u)

    def finish(
        self, x: Tensor, gate: Tensor, mixed: Tensor, batch: MicroBatch, lists: Lists | None
    ) -> Tensor:
        x = torch.add(x, self.out(self.dropout(_rms_norm(mixed) * gate, batch, lists)))
        normed = _rms_norm(x)
        fed = functional.silu(self.gate(normed)) * self.up(normed)
        return torch.add(x, self.down(self.feed_dropout(fed, batch, lists)))


class TransformerLayer(Layer):
    kind = "softmax"

    def __init__(self, shape: Shape, dropouts: tuple[Dropout, Dropout]) -> None:
        super().__init__(shape, dropouts)
        width = shape.width
        self.norm, self.feed_norm = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        # A bias on the keys would change no softmax, and its gradient would be rounding alone.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)

    def project(self, x: Tensor) -> Projected:
        q, k, v = self.by_head(self.qkv(self.norm(x)), 3)
        return Projected(q, k, v, x)

    def finish(
        self, x: Tensor, gate: Tensor, mixed: Tensor, batch: MicroBatch, lists: Lists | None
    ) -> Tensor:
        x = torch.add(x, self.dropout(self.out(mixed), batch, lists))
        fed = self.down(self.up(self.feed_norm(x)).relu_())
        return torch.add(x, self.feed_dropout(fed, batch, lists))


def normal(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


def _layer_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], eps=_EPS)


def _rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, [x.shape[1]], eps=_EPS)
