"""Stacks of causal layers over a list's tokens, which lie end to end with no padding.

A block with candidates runs in two steps. The history gives each layer's keys and values, which
are the prefix, and the candidates are then ranked against that. Training does both on each batch.
A server keeps a user's prefix in a `Past`, extends it by new events, and ranks against it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, cast

from torch import Tensor, nn

from nestc_runtime.dense.dropout import Dropout
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.sequences.attention import Timeline, attend
from nestc_runtime.sequences.candidates import attend_candidates
from nestc_runtime.sequences.layers import (
    FuXiLayer,
    HSTULayer,
    Layer,
    Projected,
    Shape,
    TransformerLayer,
    normal,
)
from nestc_runtime.sequences.past import Past, attend_new, attend_pasts
from nestc_runtime.sequences.tiles import rows_at


class Block(nn.Module):
    """Layers over the input times the root of its width, plus a learnt position."""

    layer: ClassVar[type[HSTULayer | FuXiLayer | TransformerLayer]]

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
        candidates: bool = False,
    ) -> None:
        super().__init__()
        shape = Shape(width, heads, hidden or width, longest, longest + candidates, timed)

        def dropouts(number: int) -> tuple[Dropout, Dropout]:
            stem = f"{name}.layers.{number}"
            return Dropout(dropout, seed, stem), Dropout(dropout, seed, f"{stem}.feed")

        self.positions = normal(shape.positions, width, std=width**-0.5)
        self.layers = nn.ModuleList(self.layer(shape, dropouts(n)) for n in range(layers))

    @property
    def stack(self) -> Sequence[Layer]:
        return cast(list[Layer], list(self.layers))

    def forward(
        self, x: Tensor, batch: MicroBatch, lists: Lists, times: Tensor | None = None
    ) -> Tensor:
        timeline = Timeline(lists, times, batch.attention)
        x = self.placed(x, lists.positions)
        for layer in self.stack:
            x = _causal(layer, x, layer.project(x), batch, timeline)
        return x

    def prefix(
        self, x: Tensor, batch: MicroBatch, lists: Lists, times: Tensor | None = None
    ) -> "Prefixes":
        """The batch's histories. No candidate reads the last layer's results, so none is made."""
        timeline = Timeline(lists, times, batch.attention)
        x, keys_values = self.placed(x, lists.positions), []
        for number, layer in enumerate(self.stack, 1):
            projected = layer.project(x)
            keys_values.append((projected.k, projected.v))
            if number < len(self.layers):
                x = _causal(layer, x, projected, batch, timeline)
        return _Computed(self, timeline, keys_values)

    def extend(self, x: Tensor, batch: MicroBatch, past: Past, times: Tensor | None = None) -> None:
        """Adds one sample's next tokens to its past, which must have room for them."""
        new = slice(past.length, past.length + len(x))
        if past.times is not None and times is not None:
            past.times[new] = times
        x = self.positions[new].add(x, alpha=x.shape[1] ** 0.5)
        for number, layer in enumerate(self.stack):
            q, k, v, gate = layer.project(x)
            past.write(number, k, v)
            if number + 1 < len(self.layers):
                mixed = attend_new(layer.attention, (q, k, v), past, number, batch.attention)
                x = layer.finish(x, gate, mixed, batch, None)
        past.length = new.stop

    def cached(self, pasts: Sequence[Past]) -> "Prefixes":
        """What `prefix` would give for a batch whose samples have these pasts."""
        return _Cached(self, pasts)

    def placed(self, x: Tensor, positions: Tensor) -> Tensor:
        return rows_at(self.positions, positions).add(x, alpha=x.shape[1] ** 0.5)


class HSTU(Block):
    """Zhai et al., 2024: pointwise attention, gated, with no feed-forward network."""

    layer = HSTULayer


class FuXi(Block):
    """FuXi-alpha (Ye et al., 2025): content, position and time each attend in a channel."""

    layer = FuXiLayer


class Transformer(Block):
    """SASRec (Kang and McAuley, 2018): softmax attention, with a norm before each sublayer."""

    layer = TransformerLayer


class Prefixes(ABC):
    """A block's keys and values of each sample's history."""

    @abstractmethod
    def rank(
        self, x: Tensor, batch: MicroBatch, candidates: Lists, now: Tensor | None = None
    ) -> Tensor:
        """What the block gives for each candidate as the one token after its history."""


@dataclass(frozen=True)
class _Computed(Prefixes):
    block: Block
    timeline: Timeline
    keys_values: Sequence[Sequence[Tensor]]  # by layer

    def rank(
        self, x: Tensor, batch: MicroBatch, candidates: Lists, now: Tensor | None = None
    ) -> Tensor:
        history, times = self.timeline.lists, self.timeline.times
        following = _Following(candidates, history)
        x = self.block.placed(x, following.positions)
        for layer, kept in zip(self.block.stack, self.keys_values, strict=True):
            *qkv, gate = layer.project(x)
            mixed = attend_candidates(layer.attention, qkv, following, now, kept, history, times)
            x = layer.finish(x, gate, mixed, batch, following)
        return x


@dataclass(frozen=True)
class _Cached(Prefixes):
    block: Block
    pasts: Sequence[Past]

    def rank(
        self, x: Tensor, batch: MicroBatch, candidates: Lists, now: Tensor | None = None
    ) -> Tensor:
        counts, positions = candidates.host_lengths.tolist(), self.block.positions
        x = x * x.shape[1] ** 0.5
        for own, past in zip(x.split(counts), self.pasts, strict=True):
            own += positions[past.length]
        for number, layer in enumerate(self.block.stack):
            *qkv, gate = layer.project(x)
            mixed = attend_pasts(
                layer.attention, qkv, counts, now, self.pasts, number, batch.attention
            )
            x = layer.finish(x, gate, mixed, batch, None)
        return x


class _Following(Lists):
    """Candidates, each at the position after its history. Dropout too treats them as that token."""

    def __init__(self, candidates: Lists, history: Lists) -> None:
        lengths = Lengths(candidates.lengths, candidates.host_lengths)
        super().__init__(lengths, tokens=candidates.tokens)
        self._history = history

    @cached_property
    def positions(self) -> Tensor:
        return self._history.lengths[self.owners]


def _causal(
    layer: Layer, x: Tensor, projected: Projected, batch: MicroBatch, timeline: Timeline
) -> Tensor:
    q, k, v, gate = projected
    mixed = attend(layer.attention, q, k, v, timeline)
    return layer.finish(x, gate, mixed, batch, timeline.lists)
