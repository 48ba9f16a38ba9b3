"""What a generated `fused.py` calls, for one micro-batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.fused.backend import Backend, packed
from nestc_runtime.fused.chain import Chain
from nestc_runtime.fused.kernels import Kernel
from nestc_runtime.fused.lookups import InPlace, Lookups
from nestc_runtime.fused.repeats import Tokens, merge_repeats
from nestc_runtime.fused.steps import Formula, Operand, Product, Step
from nestc_runtime.fused.tiles import Tile, blocks_of, host_tiles, one_tile, starts_of


class Link(NamedTuple):
    """A layer's matrix product, then a kernel that adds its bias. Either may be absent."""

    layer: nn.Module | None = None
    kernel: Kernel | None = None
    operands: Sequence[Tensor | InPlace] = ()
    shared: bool = False  # the layer has other uses, whose gradients autograd adds to this one's

    @property
    def width(self) -> int:
        return self.kernel.width if self.kernel else self.linear.out_features

    @property
    def linear(self) -> nn.Linear:
        assert isinstance(self.layer, nn.Linear)
        return self.layer


class Fusion:
    """Its backward pass may be run once, and adds weights' gradients straight to `totals`.

    It calls `when_added` with a weight of a chain as soon as that weight's total is complete.
    """

    def __init__(
        self,
        backend: Backend,
        lookups: Lookups,
        totals: Mapping[Tensor, Tensor],
        when_added: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.lookups = lookups
        self._backend = backend
        self._totals, self._when_added = totals, when_added
        self.products = torch.float32  # the type of matrix products

    def chain(
        self,
        links: Sequence[Link],
        source: Tensor | None = None,
        lists: Lists | None = None,
        merge: bool = False,
    ) -> Tensor:
        """Applies each link in turn to the rows of `source`, or to the first kernel's results.

        With `merge`, the last kernel's last operand is how many tokens each stands for.
        """
        first = links[0].operands[0] if source is None else source
        rows = len(first) if lists is None else lists.tokens
        device = (first.rows if isinstance(first, InPlace) else first).device
        starts = blocks_of(rows, device) if lists is None else starts_of(lists.lengths)
        tokens = self._tokens(links, starts, rows, merge)
        pooled = bool(links[-1].kernel and links[-1].kernel.pooled)
        steps = list(self._steps(links, tokens, source is None or source.requires_grad))
        shape = len(starts) - 1 if pooled else rows, links[-1].width
        tiles = self._tiles(links, tokens.starts, rows, per_token=lists is not None)
        return Chain(steps, tiles, shape, pooled).run(source)

    def pairs(self, kernel: str, blocks: Sequence[Tensor]) -> Tensor:
        """`dot_interaction` of the vectors in blocks of `[vectors, rows, width]`."""
        homes = [self.lookups.homes.get(block) for block in blocks]
        arguments = self._backend, kernel, homes, *(block.float() for block in blocks)
        products: Tensor = _Pairs.apply(*arguments)  # type: ignore[no-untyped-call]
        return products

    def _tokens(self, links: Sequence[Link], starts: Tensor, rows: int, merge: bool) -> Tokens:
        """On a device, counting the distinct tokens would make the host wait."""
        gathered = [x for link in links for x in link.operands if isinstance(x, InPlace)]
        if merge and self._backend.on_host:
            return merge_repeats(starts, gathered)
        repeats = gathered[0].rows.new_ones(rows, 1) if merge else None
        return Tokens(starts, [lookup.offsets for lookup in gathered], repeats)

    def _tiles(
        self, links: Sequence[Link], starts: Tensor, rows: int, per_token: bool
    ) -> list[Tile]:
        """Samples are few and their layers wide, and a device wants all its work at once."""
        if per_token and self._backend.on_host:
            return list(host_tiles(starts.numpy(), max(link.width for link in links)))
        return one_tile(self._backend.array(starts), rows)

    def _steps(self, links: Sequence[Link], tokens: Tokens, passes_back: bool) -> Iterator[Step]:
        offsets = iter(tokens.offsets)
        for place, link in enumerate(links):
            given = list(link.operands)
            if link.layer is not None:
                layer, given = link.linear, [link.linear.bias, *given]
                total = (
                    torch.zeros_like(layer.weight) if link.shared else self._totals[layer.weight]
                )
                biased, when_added = link.kernel is None, None if link.shared else self._when_added
                yield Product(
                    layer, total, biased, passes_back or place > 0, self.products, when_added
                )
            if link.kernel is None:
                continue
            if tokens.repeats is not None and link.kernel.pooled:
                given.append(tokens.repeats)
            roles = (role for role in link.kernel.roles if role != "product")
            operands = [
                Operand(role, x.leaf, x.rows, next(offsets))
                if isinstance(x, InPlace)
                else Operand(role, x.float())
                for role, x in zip(roles, given, strict=True)
            ]
            yield Formula(
                link.kernel, operands, len(tokens.starts) - 1, self._backend, self.products
            )


Losses = Callable[[Any, MicroBatch, Fusion], Sequence[Tensor]]


def under_autocast(losses: Losses) -> Losses:
    """The pass with its matrix products in bfloat16, in torch's operations and in chains alike."""

    def rounded(graph: Any, batch: MicroBatch, fusion: Fusion) -> Sequence[Tensor]:
        fusion.products = torch.bfloat16
        with torch.autocast(batch.places.device.type, torch.bfloat16):
            return losses(graph, batch, fusion)

    return rounded


class FusedPass(NamedTuple):
    """A package's `fused.losses`, which gives what its `Dense.losses` does, and the kernels."""

    losses: Losses
    backend: Backend
    warm_up: Callable[[Tensor, Tensor], None] | None  # Triton's; given floats and indices


class _Pairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, kernel: str, homes: Sequence[Tensor | None], *blocks: Tensor
    ) -> Tensor:
        vectors, rows = sum(map(len, blocks)), blocks[0].shape[1]
        out = blocks[0].new_empty(rows, vectors * (vectors - 1) // 2)
        ctx.backend, ctx.kernel, ctx.homes = backend, kernel, homes
        ctx.save_for_backward(*blocks)
        _launch(backend, kernel, *blocks, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        blocks = ctx.saved_tensors
        gradients = [
            block.new_empty(block.shape) if home is None else home
            for block, home in zip(blocks, ctx.homes, strict=True)
        ]
        _launch(ctx.backend, f"{ctx.kernel}_backward", *blocks, gradient, *gradients)
        return None, None, None, *gradients


def _launch(backend: Backend, kernel: str, *tensors: Tensor) -> None:
    if rows := tensors[0].shape[1]:
        backend.kernels[kernel](rows, *(backend.array(packed(t)) for t in tensors))
