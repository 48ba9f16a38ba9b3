"""The two kinds of step in a chain. Each works on one tile at a time, forwards and backwards."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from nestc_runtime.fused.backend import Backend
from nestc_runtime.fused.kernels import Kernel, Role
from nestc_runtime.fused.matmul import add_weight_gradient, product
from nestc_runtime.fused.tiles import Array, Tile


class Step(Protocol):
    """`x` is what the step before gave, which a kernel at the head of a chain has not."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        """What else it reads that may have a gradient."""

    def forward(self, tile: Tile, x: Tensor, out: Tensor | None) -> Tensor:
        """Returns its result, in `out` if that is given."""

    def begin_backward(self) -> None: ...

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        """Turns the gradient of its result `y` into that of `x`, which it may overwrite."""

    def gradients(self) -> Sequence[Tensor | None]:
        """Those of `inputs`, once every tile is done."""


class Product:
    """Adds its weight's gradient straight to `total`, which then stands for that gradient."""

    def __init__(self, layer: nn.Linear, total: Tensor, biased: bool, passes_back: bool) -> None:
        self.inputs = [layer.weight, layer.bias] if biased else [layer.weight]
        self._weight = layer.weight.detach()
        self._bias = layer.bias.detach() if biased else None
        self._total = total
        self._passes_back = passes_back
        self._bias_gradient: Tensor | None = None

    def forward(self, tile: Tile, x: Tensor, out: Tensor | None) -> Tensor:
        y = product(x, self._weight, tile.steady)
        return y if self._bias is None else torch.add(y, self._bias, out=y if out is None else out)

    def begin_backward(self) -> None:
        self._transposed = self._weight.T
        self._bias_gradient = None if self._bias is None else torch.zeros_like(self._bias)

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        if self._bias_gradient is not None:
            self._bias_gradient += gradient.sum(0)
        add_weight_gradient(self._total, x, gradient, tile.steady)
        return product(gradient, self._transposed, tile.steady) if self._passes_back else x

    def gradients(self) -> Sequence[Tensor | None]:
        return [self._total, self._bias_gradient][: len(self.inputs)]


class Operand(NamedTuple):
    role: Role
    tensor: Tensor  # as autograd knows it
    rows: Tensor | None = None  # if it is gathered: from these, at those offsets
    offsets: Tensor | None = None


class Formula:
    """A generated kernel, with its operands other than the product."""

    def __init__(
        self, kernel: Kernel, operands: Sequence[Operand], lists: int, backend: Backend
    ) -> None:
        self._kernel, self._lists, self._array = kernel, lists, backend.array
        self._forward = backend.kernels[kernel.name]
        self._backward = backend.kernels[f"{kernel.name}_backward"]
        self._follows = kernel.roles[0] == "product"
        self._like = operands[0].tensor
        self._learning = [operand for operand in operands if operand.role != "fixed"]
        self._cut = [(self._array(t), by) for operand in operands for t, by in _read(operand)]
        self.inputs = [operand.tensor for operand in self._learning]

    def forward(self, tile: Tile, x: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            rows = tile.rows.stop - tile.rows.start
            out = x if self._kernel.overwrites else self._like.new_empty(rows, self._kernel.width)
        own = [self._array(x)] if self._follows else []
        self._forward(
            tile.list_count, tile.starts, *own, *_parts(self._cut, tile), self._array(out)
        )
        return out

    def begin_backward(self) -> None:
        self._gradients = [self._gradient_of(operand) for operand in self._learning]
        self._cut_gradients: list[tuple[Array, str | None]] = [
            (self._array(gradient), "lists" if operand.role in ("bias", "lists") else "rows")
            for operand, gradient in zip(self._learning, self._gradients, strict=True)
        ]

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        own = [self._array(x)] if self._follows else []
        read = *own, *_parts(self._cut, tile), self._array(y), self._array(gradient)
        self._backward(
            tile.list_count, tile.starts, *read, *own, *_parts(self._cut_gradients, tile)
        )
        return x

    def gradients(self) -> Sequence[Tensor | None]:
        pairs = zip(self._learning, self._gradients, strict=True)
        return [found.sum(0) if operand.role == "bias" else found for operand, found in pairs]

    def _gradient_of(self, operand: Operand) -> Tensor:
        if operand.role in ("bias", "lists"):
            return operand.tensor.new_zeros(self._lists, self._kernel.width)
        if operand.role == "gathered":
            return operand.tensor.detach()
        return operand.tensor.new_empty(operand.tensor.shape)


def _read(operand: Operand) -> Iterator[tuple[Tensor, str | None]]:
    """An operand's arrays, each with the field of a `Tile` that cuts it."""
    if operand.role == "gathered":
        yield from ((cast(Tensor, operand.rows), None), (cast(Tensor, operand.offsets), "rows"))
    else:
        by = {"bias": None, "lists": "lists"}.get(operand.role, "rows")
        yield operand.tensor.detach().contiguous(), by


def _parts(arrays: Sequence[tuple[Array, str | None]], tile: Tile) -> list[Array]:
    return [array[getattr(tile, by)] if by else array for array, by in arrays]
