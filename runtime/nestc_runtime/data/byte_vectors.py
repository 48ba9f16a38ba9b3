"""Steps for `scan` that take several bytes of text at once. They check no bounds.

A loop over a cell's bytes ends at a place that the processor cannot predict, and that mistake
costs more than the work on a short cell. These steps have no branch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WIDTH = 16
_BYTE = ir.IntType(8)
_VECTOR = ir.VectorType(_BYTE, WIDTH)


def _copy_until(typing: object, text: Any, place: Any, cells: Any, size: Any, end: Any) -> object:
    """Copies WIDTH bytes from `text[place:]` to `cells[size:]`, which must both have that many.

    Returns how many of them come before the first that is `end` or a line feed.
    """

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
        def equals(byte: ir.Value) -> ir.Value:
            first = builder.insert_element(_VECTOR(None), byte, ir.IntType(32)(0))
            zeros = ir.VectorType(ir.IntType(32), WIDTH)(None)
            return builder.icmp_unsigned("==", loaded, builder.shuffle_vector(first, first, zeros))

        loaded = builder.load(_address(context, builder, text, args[:2], _VECTOR), align=1)
        builder.store(loaded, _address(context, builder, cells, args[2:4], _VECTOR), align=1)
        found = builder.or_(equals(args[4]), equals(_BYTE(ord("\n"))))
        count = builder.cttz(builder.bitcast(found, ir.IntType(WIDTH)), ir.IntType(1)(0))
        return builder.zext(count, context.get_value_type(types.intp))

    return types.intp(text, types.intp, cells, types.intp, types.uint8), emit


def _load_word(typing: object, text: Any, place: Any) -> object:
    """The eight bytes from `text[place]` on, with the first as the lowest."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
        return builder.load(_address(context, builder, text, args, ir.IntType(64)), align=1)

    return types.uint64(text, types.intp), emit


def _address(
    context: Any, builder: ir.IRBuilder, array: types.Type, args: Sequence[ir.Value], of: ir.Type
) -> ir.Value:
    data = context.make_array(array)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), of.as_pointer())


copy_until: Callable[..., int] = intrinsic(_copy_until)
load_word: Callable[..., np.uint64] = intrinsic(_load_word)
