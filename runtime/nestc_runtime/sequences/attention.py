"""Causal attention with relative biases, on jagged lists, in PyTorch or a package's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.dense.attention_kernels import AttentionKernels, KernelsByShape
from nestc_runtime.dense.compiling import is_exporting, uncompiled
from nestc_runtime.dense.lists import Lists
from nestc_runtime.sequences.kernels import Launch, tiles_of
from nestc_runtime.sequences.tiles import Tile, Tiling, bundles, one_tile, rows_at, with_spare_row
from nestc_runtime.spec import GAP_BUCKETS

Kind = Literal["hstu", "fuxi", "softmax"]

HIDDEN = -1e30  # a score whose SiLU, softmax weight and gradients are all exactly zero


class Attention(NamedTuple):
    """One layer's form of attention, and its biases. `attend` has the formulas."""

    kind: Kind
    longest: int  # the declared maximum length
    by_distance: Tensor | None
    by_gap: Tensor | None

    @property
    def biases(self) -> list[Tensor]:
        return [bias for bias in (self.by_distance, self.by_gap) if bias is not None]

    @property
    def channels(self) -> int:
        return 1 + len(self.biases) if self.kind == "fuxi" else 1

    def scale(self, dim: int) -> float:
        return dim**-0.5 if self.kind == "softmax" else 1 / self.longest

    def kernels_among(self, found: KernelsByShape, heads: int, dim: int) -> AttentionKernels | None:
        return found.get((self.kind, self.by_gap is not None, heads, dim))

    def with_biases(self, biases: Sequence[Tensor]) -> "Attention":
        by_distance = None if self.by_distance is None else biases[0]
        by_gap = None if self.by_gap is None else biases[-1]
        return Attention(self.kind, self.longest, by_distance, by_gap)


@dataclass(frozen=True)
class Timeline:
    """Where and when each token is."""

    lists: Lists
    times: Tensor | None = None  # [tokens] of int64
    kernels: KernelsByShape = field(default_factory=dict)

    @cached_property
    def tiles(self) -> Callable[[int], Tensor]:
        """The kernels' tiles of so many rows, which all layers share."""
        return cache(partial(tiles_of, self.lists))


@uncompiled
def attend(attention: Attention, q: Tensor, k: Tensor, v: Tensor, timeline: Timeline) -> Tensor:
    """`[tokens, channels * heads * dim]`, from `q`, `k` and `v` of `[tokens, heads, dim]`.

    Token i meets each token j <= i of its list. With n the declared maximum length,
    P = by_distance[i - j] and T = by_gap[gap_buckets(times[i] - times[j])], each head gives:

        hstu      silu(q k' + P + T) v / n
        fuxi      silu(q k') v / n,   P v,   T v      as channels, side by side
        softmax   softmax(q k' / sqrt(dim) + P + T) v

    A bias that is None is left out, and so is its channel.
    """
    _, heads, dim = q.shape
    biases, width = attention.biases, attention.channels * heads * dim
    if kernels := attention.kernels_among(timeline.kernels, heads, dim):
        tiled, is_softmax = timeline.tiles(kernels.rows), attention.kind == "softmax"
        launch = Launch(kernels, tiled, timeline.times, attention.scale(dim), width, is_softmax)
        return launch(q, k, v, *biases)
    lists, times = timeline.lists, None if attention.by_gap is None else timeline.times
    compute = partial(_attend_tile, attention)
    if is_exporting():
        tile = one_tile(lists, lists)
        padded = (rows_at(with_spare_row(each), tile.keys) for each in (q, k, v))
        times = None if times is None else with_spare_row(times)
        return compute(times, tile, *padded, *biases)[lists.owners, lists.positions]
    groups = bundles(lists, lambda rows, length: heads * rows * length)
    tiles = [tile for bundle in groups for tile in bundle.tiles()]
    return Tiling(lambda: tiles, partial(compute, times), width)(q, [k, v], biases)


def gap_buckets(gaps: Tensor) -> Tensor:
    """Two buckets for each doubling of 1 + |gap|: 1, 1.5, 2, 3, 4, 6, 8 and so on begin them.

    They are read from the bits of a float32. A logarithm would round differently on each device.
    """
    sizes = gaps.float().abs_().add_(1)
    if is_exporting():  # ONNX cannot read a float's bits
        firsts = [2.0 ** (n // 2) * (1 + n % 2 / 2) for n in range(1, GAP_BUCKETS)]
        return torch.searchsorted(sizes.new_tensor(firsts), sizes, right=True)
    return sizes.view(torch.int32).bitwise_right_shift_(22).sub_(2 * 127)


def gap_biases(by_gap: Tensor, now: Tensor, then: Tensor) -> Tensor:
    """`[lists, a, b]`, from the times `[lists, a]` of queries and `[lists, b]` of keys."""
    return rows_at(by_gap, gap_buckets(now.unsqueeze(2) - then.unsqueeze(1)))


def attend_last(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, gap_bias: Tensor | None
) -> Tensor:
    """`attend` on `[lists, tokens, heads, dim]`, where the queries are the last of the keys."""
    kind, longest, by_distance, _ = attention
    rows, columns = q.shape[1], k.shape[1]
    nothing, gaps = q.new_zeros(columns), [] if gap_bias is None else [gap_bias]
    distances = nothing if by_distance is None else by_distance
    if kind == "softmax":
        q = q * q.shape[-1] ** -0.5
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
    if kind == "fuxi":
        scores += _by_distance(nothing, rows, columns, HIDDEN)
        matrices = [] if by_distance is None else [_by_distance(distances, rows, columns, 0)]
        matrices += [matrix.tril(columns - rows) for matrix in gaps]
        others = [matrix @ v.flatten(2) for matrix in matrices]
        return torch.cat([_mix(silu(scores), v) / longest, *others], dim=2)
    scores += sum(gaps, _by_distance(distances, rows, columns, HIDDEN)).unsqueeze(-3)
    if kind == "softmax":
        return _mix(scores.softmax(-1), v)
    return _mix(silu(scores), v) / longest


def silu(scores: Tensor) -> Tensor:
    """In place, unless a gradient will need the scores."""
    return functional.silu(scores, inplace=not scores.requires_grad)


def _attend_tile(
    attention: Attention,
    times: Tensor | None,
    tile: Tile,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *biases: Tensor,
) -> Tensor:
    gaps = None
    if times is not None:
        gaps = gap_biases(biases[-1], rows_at(times, tile.queries), rows_at(times, tile.keys))
    return attend_last(attention.with_biases(biases), q, k, v, gaps)


def _mix(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)


def _by_distance(bias: Tensor, rows: int, columns: int, future: float) -> Tensor:
    """`[rows, columns]`. Each row is a window on one vector, so no index is needed."""
    if is_exporting():  # a window's size cannot be a symbol
        keys = torch.arange(columns, device=bias.device)
        distances = keys[columns - rows :, None] - keys
        return bias[distances.clamp(0, len(bias) - 1)].masked_fill(distances < 0, future)
    line = functional.pad(bias[:columns].flip(0), (0, rows - 1), value=future)
    return line.unfold(0, columns, 1).flip(0)
