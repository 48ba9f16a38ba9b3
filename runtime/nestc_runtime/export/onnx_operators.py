"""The operations of torch that its ONNX exporter lacks, or translates at a quadratic cost."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from onnxscript import ir
from onnxscript import opset18 as op

OPSET = 18
Value: TypeAlias = Any  # a tensor of the ONNX graph

# Giles, "Approximating the erfinv function" (2010): for w below 5 and above, highest power first.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _searchsorted(ordered: Value, values: Value, *, right: bool = False) -> Value:
    """A binary search, unrolled, since the number of bounds or of a table's ids is fixed."""
    (size,), precedes = ordered.shape, op.LessOrEqual if right else op.Less
    places = _zeros(op.Shape(values))
    while size > 1:
        half = size // 2
        size -= half
        further = op.Add(places, half)
        places = op.Where(precedes(op.Gather(ordered, further), values), further, places)
    return op.Add(
        places, op.Cast(precedes(op.Gather(ordered, places), values), to=ir.DataType.INT64)
    )


def _repeat_interleave(repeats: Value, *, output_size: Value = None) -> Value:
    """Each token's list is the number of lists that end at or before it."""
    ends = op.CumSum(repeats, 0)
    slots = _zeros(op.ReduceSum(op.Concat(repeats, [1], axis=0)))  # one more than the tokens
    ended = op.ScatterElements(slots, ends, op.Add(_zeros(op.Shape(ends)), 1), reduction="add")
    return op.Slice(op.CumSum(ended, 0), [0], [-1])


def _stable_sort(
    values: Value, *, stable: bool = True, dim: int = -1, descending: bool = False
) -> Value:
    """ONNX's `TopK` keeps equal values in their order."""
    return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)


def _masked_fill(values: Value, mask: Value, value: Value | float) -> Value:
    """ONNX Runtime has no `Where` for booleans."""
    if values.dtype == ir.DataType.BOOL:
        return op.Or(values, mask) if value else op.And(values, op.Not(mask))
    if not isinstance(value, ir.Value):
        value = op.Constant(value=ir.tensor(value, dtype=values.dtype))
    return op.Where(mask, op.Cast(value, to=values.dtype), values)


def _erfinv(x: Value) -> Value:
    w = op.Neg(op.Log(op.Mul(op.Sub(1.0, x), op.Add(1.0, x))))
    centre, tails = (
        _polynomial(_CENTRE, op.Sub(w, 2.5)),
        _polynomial(_TAILS, op.Sub(op.Sqrt(w), 3.0)),
    )
    return op.Mul(op.Where(op.Less(w, 5.0), centre, tails), x)


def _polynomial(coefficients: tuple[float, ...], x: Value) -> Value:
    total: Value = coefficients[0]
    for coefficient in coefficients[1:]:
        total = op.Add(op.Mul(total, x), coefficient)
    return total


def _zeros(shape: Value) -> Value:
    return op.ConstantOfShape(shape, value=ir.tensor([0], dtype=ir.DataType.INT64))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.repeat_interleave.Tensor: _repeat_interleave,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.masked_fill.Scalar: _masked_fill,
    torch.ops.aten.erfinv.default: _erfinv,
}
