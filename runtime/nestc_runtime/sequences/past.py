"""The keys and values that a block keeps of one history, and attention against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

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


def attend_new(attention: Attention, q: Tensor, past: Past, layer: int) -> Tensor:
    """`attend` for the tokens that have just been written after the past's filled ones."""
    kind, longest, by_distance, by_gap = attention
    stored, parts = past.keys_values[layer, :, None].transpose(2, 3), []
    for first in range(0, len(q), _ROWS):
        queries = q[None, first : first + _ROWS]
        end = past.length + first + queries.shape[1]
        gaps = None
        if by_gap is not None and past.times is not None:
            times = past.times[None, :end]
            gaps = gap_biases(by_gap, times[:, past.length + first :], times)
        k, v = stored[:, :, :end]
        parts.append(attend_last(kind, queries, k, v, by_distance, gaps, longest)[0])
    return _joined(parts)


def attend_pasts(
    attention: Attention,
    qkv: Sequence[Tensor],
    counts: Sequence[int],
    now: Tensor | None,
    pasts: Sequence[Past],
    layer: int,
) -> Tensor:
    """`attend_candidates` for samples with so many candidates each, whose histories are cached."""
    parts, first = [], 0
    for sample, (count, past) in enumerate(zip(counts, pasts, strict=True)):
        length, biases = past.length, []
        if attention.by_distance is not None:
            biases.append(attention.by_distance[None, None, 1 : length + 1].flip(2))
        if attention.by_gap is not None and past.times is not None and now is not None:
            moment = now[None, sample : sample + 1]
            biases.append(gap_biases(attention.by_gap, moment, past.times[None, :length]))
        keys, values = past.keys_values[layer, :, None, :, :length]
        own = [each[None, first : first + count] for each in qkv]
        parts.append(attend_alone(attention, own, keys, values, biases)[0])
        first += count
    return _joined(parts)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
