"""The two kinds of step in a chain. Each works on one tile at a time, forwards and backwards."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from nestc_runtime.fused.backend import Backend, packed
from nestc_runtime.fused.kernels import Kernel, Role, rounds
from nestc_runtime.fused.matmul import add_weight_gradient, product
from nestc_runtime.fused.tiles import Array, Tile

_SUMMED = ("bias", "lists")  # the roles whose gradient has a row for each list, which is added to


class Step(Protocol):
    """`x` is what the step before gave, which a kernel at the head of a chain has not."""

    dtype: torch.dtype  # of its result
    zeros: int  # how many floats its backward pass adds to

    @property
    def inputs(self) -> Sequence[Tensor]:
        """What else it reads that may have a gradient."""

    def forward(self, tile: Tile, x: Tensor, out: Tensor | None) -> Tensor:
        """Returns its result, in `out` if that is given."""

    def begin_backward(self, zeros: Tensor) -> None:
        """Takes those floats. A chain clears all its steps' with one launch."""

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        """Turns the gradient of its result `y` into that of `x`, which it may overwrite."""

    def gradients(self) -> Sequence[Tensor | None]:
        """Those of `inputs`, once every tile is done."""


class Product:
    """Adds its weight's gradient straight to `total`, which then stands for that gradient."""

    def __init__(
        self,
        layer: nn.Linear,
        total: Tensor,
        biased: bool,
        passes_back: bool,
        dtype: torch.dtype,
        when_added: Callable[[Tensor], None] | None,
    ) -> None:
        self.dtype, self.zeros = dtype, 0
        self.inputs = [layer.weight, layer.bias] if biased else [layer.weight]
        self._weight = layer.weight.detach().to(dtype)
        self._bias = layer.bias.detach().to(dtype) if biased else None
        self._total, self._when_added = total, when_added
        self._passes_back = passes_back
        self._factors: list[Tensor] = []  # each tile's `x`, in the product's type
        self._bias_gradient: Tensor | None = None

    def forward(self, tile: Tile, x: Tensor, out: Tensor | None) -> Tensor:
        self._factors.append(x.to(self.dtype))
        y = product(self._factors[-1], self._weight, self._bias)
        return y if out is None else out.copy_(y)

    def begin_backward(self, zeros: Tensor) -> None:
        self._transposed = self._weight.T

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        if self._bias is not None:
            share, so_far = gradient.sum(0, dtype=torch.float32), self._bias_gradient
            self._bias_gradient = share if so_far is None else so_far.add_(share)
        gradient = gradient.to(self.dtype)
        add_weight_gradient(self._total, self._factors.pop(), gradient)
        if self._when_added and not self._factors:
            self._when_added(self.inputs[0])
        return product(gradient, self._transposed) if self._passes_back else x

    def gradients(self) -> Sequence[Tensor | None]:
        if self._bias is None:
            return [self._total]
        found = self._bias_gradient
        return [self._total, torch.zeros_like(self.inputs[1]) if found is None else found]


class Operand(NamedTuple):
    role: Role
    tensor: Tensor  # as autograd knows it
    rows: Tensor | None = None  # if it is gathered: from these, at those offsets
    offsets: Tensor | None = None


class Formula:
    """A generated kernel, with its operands other than the product."""

    def __init__(
        self,
        kernel: Kernel,
        operands: Sequence[Operand],
        lists: int,
        backend: Backend,
        products: torch.dtype,
    ) -> None:
        self.dtype = products if rounds(kernel.roles, kernel.pooled) else torch.float32
        self._summed = sum(operand.role in _SUMMED for operand in operands)
        self.zeros = self._summed * -(-lists * kernel.width // 4) * 4  # each stays aligned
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
            in_place = self._kernel.overwrites and x.dtype == self.dtype
            out = (
                x if in_place else self._like.new_empty(rows, self._kernel.width, dtype=self.dtype)
            )
        own = [self._array(x)] if self._follows else []
        self._forward(
            tile.list_count, tile.starts, *own, *_parts(self._cut, tile), self._array(out)
        )
        return out

    def begin_backward(self, zeros: Tensor) -> None:
        sums = iter(zeros.tensor_split(max(self._summed, 1)))
        self._gradients = [self._gradient_of(operand, sums) for operand in self._learning]
        self._cut_gradients: list[tuple[Array, str | None]] = [
            (self._array(gradient), "lists" if operand.role in _SUMMED else "rows")
            for operand, gradient in zip(self._learning, self._gradients, strict=True)
        ]

    def backward(self, tile: Tile, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        own = [self._array(x)] if self._follows else []
        read = *own, *_parts(self._cut, tile), self._array(y), self._array(gradient.to(self.dtype))
        self._backward(
            tile.list_count, tile.starts, *read, *own, *_parts(self._cut_gradients, tile)
        )
        return x

    def gradients(self) -> Sequence[Tensor | None]:
        pairs = zip(self._learning, self._gradients, strict=True)
        return [found.sum(0) if operand.role == "bias" else found for operand, found in pairs]

    def _gradient_of(self, operand: Operand, sums: Iterator[Tensor]) -> Tensor:
        if operand.role in _SUMMED:
            return next(sums)[: self._lists * self._kernel.width].view(-1, self._kernel.width)
        if operand.role == "gathered":
            return operand.tensor.detach()
        return operand.tensor.new_empty(operand.tensor.shape)


def _read(operand: Operand) -> Iterator[tuple[Tensor, str | None]]:
    """An operand's arrays, each with the field of a `Tile` that cuts it."""
    if operand.role == "gathered":
        yield from ((cast(Tensor, operand.rows), None), (cast(Tensor, operand.offsets), "rows"))
    else:
        by = {"bias": None, "lists": "lists"}.get(operand.role, "rows")
        yield packed(operand.tensor), by


def _parts(arrays: Sequence[tuple[Array, str | None]], tile: Tile) -> list[Array]:
    return [array[getattr(tile, by)] if by else array for array, by in arrays]
