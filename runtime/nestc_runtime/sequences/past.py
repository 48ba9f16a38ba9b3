"""The keys and values that a block keeps of one history, and attention against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from nestc_runtime.dense.attention_kernels import KernelsByShape, PastKernels
from nestc_runtime.sequences.attention import Attention, attend_last, gap_biases
from nestc_runtime.sequences.candidates import attend_alone
from nestc_runtime.spec import Prefix

_ROWS = 128  # queries in a tile of scores, as in training


@dataclass
class Past:
    """Room for a history's keys and values, of which the first `length` are filled.

    Filled tokens never change, so a past can be extended while it is being copied or shared.
    """

    keys_values: Tensor  # [layers, 2, heads, capacity, dim]
    times: Tensor | None  # [capacity] of int64
    length: int = 0

    @classmethod
    def empty(cls, prefix: Prefix, capacity: int, location: torch.device) -> Self:
        shape = prefix.layers, 2, prefix.heads, capacity, prefix.dim
        times = torch.empty(capacity, dtype=torch.int64, device=location) if prefix.timed else None
        return cls(torch.empty(shape, dtype=torch.float32, device=location), times)

    @property
    def capacity(self) -> int:
        return self.keys_values.shape[3]

    @property
    def location(self) -> torch.device:
        return self.keys_values.device

    def copied(self, capacity: int, location: torch.device) -> Self:
        """The same tokens, with that much room, in that memory."""

        def copy(source: Tensor, axis: int) -> Tensor:
            shape = [*source.shape[:axis], capacity, *source.shape[axis + 1 :]]
            target = torch.empty(shape, dtype=source.dtype, device=location)
            target.narrow(axis, 0, self.length).copy_(source.narrow(axis, 0, self.length))
            return target

        times = None if self.times is None else copy(self.times, 0)
        return type(self)(copy(self.keys_values, 3), times, self.length)

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Stores `[tokens, heads, dim]` after the filled tokens. The caller then counts them."""
        keys, values = self.keys_values[layer, :, :, self.length : self.length + len(k)]
        keys.copy_(k.transpose(0, 1))
        values.copy_(v.transpose(0, 1))


def attend_new(
    attention: Attention, qkv: Sequence[Tensor], past: Past, layer: int, kernels: KernelsByShape
) -> Tensor:
    """`attend` for the tokens that have just been written after the past's filled ones."""
    q = qkv[0]
    if launch := _launcher(attention, qkv, kernels):
        times = None if past.times is None else past.times[past.length : past.length + len(q)]
        return launch(slice(0, len(q)), times, past, layer, causal=True)
    by_gap = attention.by_gap
    stored, parts = past.keys_values[layer, :, None].transpose(2, 3), []
    for first in range(0, len(q), _ROWS):
        queries = q[None, first : first + _ROWS]
        end = past.length + first + queries.shape[1]
        gaps = None
        if by_gap is not None and past.times is not None:
            times = past.times[None, :end]
            gaps = gap_biases(by_gap, times[:, past.length + first :], times)
        k, v = stored[:, :, :end]
        parts.append(attend_last(attention, queries, k, v, gaps)[0])
    return _joined(parts)


def attend_pasts(
    attention: Attention,
    qkv: Sequence[Tensor],
    counts: Sequence[int],
    now: Tensor | None,
    pasts: Sequence[Past],
    layer: int,
    kernels: KernelsByShape,
) -> Tensor:
    """`attend_candidates` for samples with so many candidates each, whose histories are cached."""
    launch, parts, first = _launcher(attention, qkv, kernels), [], 0
    for sample, (count, past) in enumerate(zip(counts, pasts, strict=True)):
        own, moment = slice(first, first + count), None if now is None else now[sample : sample + 1]
        if launch:
            times = None if moment is None else moment.expand(count).contiguous()
            parts.append(launch(own, times, past, layer, causal=False))
        else:
            parts.append(_attend_past(attention, [x[None, own] for x in qkv], moment, past, layer))
        first += count
    return _joined(parts)


def _attend_past(
    attention: Attention, qkv: Sequence[Tensor], now: Tensor | None, past: Past, layer: int
) -> Tensor:
    length, biases = past.length, []
    if attention.by_distance is not None:
        biases.append(attention.by_distance[None, None, 1 : length + 1].flip(2))
    if attention.by_gap is not None and past.times is not None and now is not None:
        biases.append(gap_biases(attention.by_gap, now[None], past.times[None, :length]))
    keys, values = past.keys_values[layer, :, None, :, :length]
    return attend_alone(attention, qkv, keys, values, biases)[0]


@dataclass(frozen=True)
class _Launcher:
    """Launches a package's kernel on one sample's tokens, since each past has its own memory."""

    attention: Attention
    kernels: PastKernels
    qkv: Tensor  # [tokens, 3, heads, dim]

    def __call__(
        self, tokens: slice, times: Tensor | None, past: Past, layer: int, causal: bool
    ) -> Tensor:
        attention, qkv = self.attention, self.qkv[tokens]
        count, _, heads, dim = qkv.shape
        firsts = torch.arange(0, count, self.kernels.rows, device=qkv.device)
        tiles = torch.stack([torch.zeros_like(firsts), torch.full_like(firsts, count), firsts], 1)
        scale = attention.scale(dim)
        own_times, past_times = ([] if x is None else [x] for x in (times, past.times))
        of_past: list[Tensor | float] = [past.keys_values[layer], *past_times]
        of_past += [past.length, past.capacity, int(causal)]
        out = qkv.new_empty(count, attention.channels * heads * dim)
        self.kernels.after_past([tiles, qkv, *attention.biases, *own_times, scale, *of_past], out)
        return out


def _launcher(
    attention: Attention, qkv: Sequence[Tensor], kernels: KernelsByShape
) -> _Launcher | None:
    """The host has no kernels: it attends in PyTorch, which is also the kernels' twin."""
    _, heads, dim = qkv[0].shape
    if found := attention.kernels_among(kernels, heads, dim):
        return _Launcher(attention, cast(PastKernels, found), torch.stack(list(qkv), 1))
    return None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
