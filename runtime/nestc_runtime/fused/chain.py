"""Runs a chain of matrix products and kernels tile by tile, as one node of autograd's graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nestc_runtime.fused.backend import packed
from nestc_runtime.fused.steps import Step
from nestc_runtime.fused.tiles import Tile


@dataclass
class Chain:
    steps: Sequence[Step]
    tiles: Sequence[Tile]
    shape: tuple[int, int]  # of the result
    pooled: bool
    _kept: list[list[Tensor]] = field(default_factory=list)  # by tile: each step's input, and more

    def run(self, source: Tensor | None) -> Tensor:
        inputs = (tensor for step in self.steps for tensor in step.inputs)
        result: Tensor = _Node.apply(self, source, *inputs)  # type: ignore[no-untyped-call]
        return result

    def forward(self, source: Tensor | None, like: Tensor) -> Tensor:
        """A result that takes several tiles, or that is added up, needs its memory in advance."""
        *others, last = self.steps
        whole = None
        if self.pooled or len(self.tiles) != 1:
            make = like.new_zeros if self.pooled else like.new_empty
            whole = make(self.shape, dtype=last.dtype)
        for tile in self.tiles:
            values = [like if source is None else source[tile.rows]]
            for step in others:
                values.append(step.forward(tile, values[-1], None))
            out = None if whole is None else self._part(whole, tile)
            self._kept.append([*values, last.forward(tile, values[-1], out)])
        return self._kept[0][-1] if whole is None else whole

    def backward(self, gradient: Tensor, of_source: bool) -> list[Tensor | None]:
        """The last tile goes first, since the cache may still hold it."""
        sizes = [step.zeros for step in self.steps]
        zeros = gradient.new_zeros(sum(sizes), dtype=torch.float32)
        for step, own in zip(self.steps, zeros.split(sizes), strict=True):
            step.begin_backward(own)
        parts = []
        for tile in reversed(self.tiles):
            values, passed = self._kept.pop(), self._part(gradient, tile)
            for step in reversed(self.steps):
                y = values.pop()
                passed = step.backward(tile, values[-1], y, passed)
            parts += [passed] * of_source
        source = torch.cat(parts[::-1]) if parts[1:] else next(iter(parts), None)
        return [source, *(found for step in self.steps for found in step.gradients())]

    def _part(self, whole: Tensor, tile: Tile) -> Tensor:
        return whole[tile.lists if self.pooled else tile.rows]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, source: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.chain = chain
        ctx.no_rows = None if source is None or len(source) else torch.empty_like(source)
        plain = None if source is None else source.detach().contiguous()
        # Detached, or the result would own the chain that owns the result.
        return chain.forward(plain, like=inputs[0]).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        chain, ctx.chain = ctx.chain, None
        source, *others = chain.backward(packed(gradient), ctx.needs_input_grad[1])
        return None, ctx.no_rows if source is None else source, *others
