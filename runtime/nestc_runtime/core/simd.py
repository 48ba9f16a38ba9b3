"""Vectors of float32 for host kernels: `load`, `store`, arithmetic and software prefetch.

numba turns off the vectorizer for straight-line code, so a loop over a narrow row is unrolled and
stays scalar. These are LLVM's own vectors, which live in registers on any processor. Widths are
literals, offsets count elements from the start of a contiguous array, and nothing is checked.
An array may hold 16-bit floats, as `jit.arrays` passes them: `load` widens and `store` rounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from nestc_runtime.core.internals import BaseContext, Context, Signature, cgutils
from nestc_runtime.core.jit import host_kernel

CACHE_LINE = 64  # bytes
_FLOAT, _HALF, _INT, _SHORT = ir.FloatType(), ir.HalfType(), ir.IntType(32), ir.IntType(16)
_FP16, _BF16 = types.uint16, types.int16
_FP16_NORMAL = 0x38800000  # the float32 bits of 2 ** -14, the smallest normal fp16
_FP16_LARGEST, _BF16_LARGEST = 0x477FE000, 0x7F7F0000  # likewise; NaN lies beyond both

Emit = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]
Typed = tuple[Signature, Emit] | None  # None makes numba refuse the arguments


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        self.llvm = ir.VectorType(_FLOAT, width)
        super().__init__(f"Vector{width}")


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))


def _intrinsic(typer: Callable[..., Typed]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return compiled


@host_kernel
def scratch(floats: int) -> NDArray[np.float32]:
    """Room for a kernel's own use. It begins on a cache line, so that vectors straddle none."""
    room = np.empty(floats + CACHE_LINE // 4, np.float32)
    return room[(CACHE_LINE - np.int64(room.ctypes.data) % CACHE_LINE) // 4 :][:floats]


@_intrinsic
def zeros(typing: Context, width: types.Type) -> Typed:
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(width.literal_value)
    return vector(width), lambda *_: ir.Constant(vector.llvm, None)


@_intrinsic
def load(typing: Context, array: types.Type, offset: types.Type, width: types.Type) -> Typed:
    if not _holds_floats(array) or not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(width.literal_value)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        address = _address(context, builder, array, args)
        stored = ir.VectorType(context.get_data_type(array.dtype), vector.width)
        address = builder.bitcast(address, stored.as_pointer())
        return _widened(builder, builder.load(address, align=array.dtype.bitwidth // 8), array)

    return vector(array, types.intp, width), emit


@_intrinsic
def store(typing: Context, array: types.Type, offset: types.Type, vector: types.Type) -> Typed:
    if not _holds_floats(array) or not isinstance(vector, Vector):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> None:
        value = _rounded(builder, args[2], array)
        address = builder.bitcast(_address(context, builder, array, args), value.type.as_pointer())
        builder.store(value, address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.intp, vector), emit


@_intrinsic
def prefetch(typing: Context, array: types.Type, offset: types.Type, width: types.Type) -> Typed:
    """Starts bringing `width` elements, of any type, into the cache. No address can fault."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    last = (width.literal_value - 1) * array.dtype.bitwidth // 8

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> None:
        start = builder.bitcast(_address(context, builder, array, args), cgutils.voidptr_t)
        for byte in (*range(0, last, CACHE_LINE), last):  # a row need not start on a line
            hints = [_INT(0), _INT(3), _INT(1)]  # to be read, kept close, and data
            line = builder.gep(start, [_INT(byte)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, *hints])

    return types.void(array, types.intp, width), emit


@_intrinsic
def count_bits(typing: Context, word: types.Type) -> Typed:
    if word != types.uint64:
        return None
    return types.int64(word), lambda context, builder, _, args: builder.ctpop(args[0])


@_intrinsic
def lowest_bit(typing: Context, word: types.Type) -> Typed:
    """The place of the lowest bit that is set. One must be."""
    if word != types.uint64:
        return None
    return types.int64(word), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@_intrinsic
def nonzero_bits(typing: Context, vector: types.Type) -> Typed:
    """A word with a bit set for each lane that is not zero, as a NaN is not."""
    if not isinstance(vector, Vector) or vector.width > 64:
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        lanes = builder.fcmp_unordered("!=", args[0], ir.Constant(vector.llvm, None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(vector.width)), ir.IntType(64))

    return types.uint64(vector), emit


@_intrinsic
def transposed(typing: Context, rows: types.Type) -> Typed:
    """The columns of a square, which is a tuple of 8 vectors of width 8."""
    if rows != types.UniTuple(Vector(8), 8):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        vectors = cgutils.unpack_tuple(builder, args[0])
        for span in (1, 2, 4):  # each round swaps one bit of the row's number with the column's
            for low in (row for row in range(8) if not row & span):
                pair = vectors[low], vectors[low + span]
                for half in (0, span):
                    lanes = [(lane & ~span | half) + 8 * bool(lane & span) for lane in range(8)]
                    picked = ir.Constant(ir.VectorType(_INT, 8), lanes)
                    vectors[low + half] = builder.shuffle_vector(*pair, picked)
        return context.make_tuple(builder, rows, vectors)

    return rows(rows), emit


@_intrinsic
def sqrt(typing: Context, vector: types.Type) -> Typed:
    if not isinstance(vector, Vector):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        return _call(builder, f"llvm.sqrt.v{vector.width}f32", vector.llvm, args)

    return vector(vector), emit


@_intrinsic
def dot(typing: Context, vector: types.Type, other: types.Type) -> Typed:
    """The sum of the products, added as a tree, as a vector of width 1."""
    if not isinstance(vector, Vector) or other != vector:
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        terms = [_FLOAT(-0.0), builder.fmul(*args)]
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        total = _call(builder, name, _FLOAT, terms, flags=("reassoc",))
        return _broadcast(context, builder, total, types.float32, Vector(1))

    return Vector(1)(vector, other), emit


@_intrinsic
def gate(typing: Context, test: types.Type, vector: types.Type) -> Typed:
    """Zero where `test` is at most 0, and `vector` elsewhere: a ReLU, and its gradient."""
    if not isinstance(vector, Vector) or test != vector:
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        zero = ir.Constant(vector.llvm, None)
        return builder.select(builder.fcmp_ordered("<=", args[0], zero), zero, args[1])

    return vector(test, vector), emit


@_intrinsic
def dither(
    typing: Context, array: types.Type, vector: types.Type, key: types.Type, column: types.Type
) -> Typed:
    """Rounds stochastically to values that a 16-bit array holds. `column` is the first lane's."""
    if not isinstance(vector, Vector) or not _holds_floats(array) or array.dtype == types.float32:
        return None
    ints, dropped = ir.VectorType(_INT, vector.width), 16 if array.dtype == _BF16 else 13

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        value, words = args[1], _random_words(builder, args[2], args[3], ints)
        lift = ints(0)
        if array.dtype == _FP16:  # its subnormals are spaced as its smallest normal numbers are
            bits = builder.bitcast(value, ints)
            tiny = builder.icmp_signed("<", builder.and_(bits, ints(2**31 - 1)), ints(_FP16_NORMAL))
            signed = builder.or_(builder.and_(bits, ints(-(2**31))), ints(_FP16_NORMAL))
            lift = builder.select(tiny, signed, lift)
        lift = builder.bitcast(lift, vector.llvm)
        bits = builder.bitcast(builder.fadd(value, lift), ints)
        bits = builder.add(bits, builder.lshr(words, ints(32 - dropped)))
        cut = builder.bitcast(builder.and_(bits, ints(-(2**dropped))), vector.llvm)
        # Past the largest value it is left to round to nearest, so that no draw overflows.
        size = builder.and_(builder.bitcast(value, ints), ints(2**31 - 1))
        largest = ints(_BF16_LARGEST if array.dtype == _BF16 else _FP16_LARGEST)
        is_past = builder.icmp_signed(">", size, largest)
        return builder.select(is_past, value, builder.fsub(cut, lift))

    return vector(array, vector, types.int64, types.int32), emit


def _random_words(
    builder: ir.IRBuilder, key: ir.Value, column: ir.Value, ints: ir.VectorType
) -> ir.Value:
    """The key's upper half plus its lower half times each column, from that one on."""

    def lanes(word: ir.Value) -> ir.Value:
        one = builder.insert_element(ints(None), word, _INT(0))
        return builder.shuffle_vector(one, one, ints(None))

    start = builder.trunc(builder.lshr(key, key.type(32)), _INT)
    columns = builder.add(lanes(column), ints(list(range(ints.count))))
    return builder.add(builder.mul(lanes(builder.trunc(key, _INT)), columns), lanes(start))


def _holds_floats(array: types.Type) -> bool:
    contiguous = isinstance(array, types.Array) and array.layout == "C"
    return contiguous and array.dtype in (types.float32, _FP16, _BF16)


def _widened(builder: ir.IRBuilder, stored: ir.Value, array: types.Array) -> ir.Value:
    floats, halves, ints = (ir.VectorType(t, stored.type.count) for t in (_FLOAT, _HALF, _INT))
    if array.dtype == _FP16:
        return builder.fpext(builder.bitcast(stored, halves), floats)
    if array.dtype == _BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, ints), ints(16)), floats)
    return stored


def _rounded(builder: ir.IRBuilder, value: ir.Value, array: types.Array) -> ir.Value:
    """To the nearest value of the array's type, and a tie to even."""
    halves, ints, shorts = (ir.VectorType(t, value.type.count) for t in (_HALF, _INT, _SHORT))
    if array.dtype == _FP16:
        return builder.bitcast(builder.fptrunc(value, halves), shorts)
    if array.dtype == _BF16:
        bits = builder.bitcast(value, ints)
        odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))
        nearest = builder.lshr(builder.add(builder.add(bits, ints(0x7FFF)), odd), ints(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, ints(0x7FC0), nearest), shorts)
    return value


def _address(
    context: BaseContext, builder: ir.IRBuilder, array: types.Array, args: Sequence[ir.Value]
) -> ir.Value:
    return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])


def _call(
    builder: ir.IRBuilder,
    name: str,
    returns: ir.Type,
    args: Sequence[ir.Value],
    flags: tuple[str, ...] = (),
) -> ir.Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=flags)


def _broadcast(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, to: Vector
) -> ir.Value:
    """Spreads a number, rounded to float32, or a vector of width 1."""
    if not isinstance(kind, Vector):
        number = context.cast(builder, value, kind, types.float32)
        value = builder.insert_element(ir.Constant(Vector(1).llvm, None), number, _INT(0))
    elif kind.width == to.width:
        return value
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(_INT, to.width), None))


def _common_vector(left: types.Type, right: types.Type) -> Vector | None:
    widths = {kind.width for kind in (left, right) if isinstance(kind, Vector)}
    numeric = all(isinstance(kind, Vector | types.Number) for kind in (left, right))
    return Vector(max(widths)) if widths and numeric and len(widths - {1}) <= 1 else None


def _define_arithmetic(instruction: str, *operators: object) -> None:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, call: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        left, right = (
            _broadcast(context, builder, value, kind, call.return_type)
            for value, kind in zip(args, call.args, strict=True)
        )
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for symbol in operators:
        type_callable(symbol)(lambda typing: _common_vector)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(symbol, *operands)(emit)


@type_callable(operator.neg)  # type: ignore[untyped-decorator]
def _type_negative(typing: Context) -> Callable[[types.Type], Vector | None]:
    return lambda vector: vector if isinstance(vector, Vector) else None


lower_builtin(operator.neg, Vector)(lambda context, builder, call, args: builder.fneg(args[0]))
_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)
