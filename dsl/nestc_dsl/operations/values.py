"""The operations that hold no state: inputs, arithmetic, activations, and those on lists."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import cast

from nestc_dsl import limits
from nestc_dsl.operations.record import (
    Operation,
    Rule,
    ShapeError,
    describe,
    equal_vectors,
    one_of_equals,
    tokens_of,
    vector,
    vectors,
)
from nestc_dsl.options import NUMBER, Kind, Option, choice, list_of, or_unset, whole
from nestc_dsl.program import Ids, Index, Number, Options, Type, Vector

COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
}
_X, _AB = ("x",), ("a", "b")
_COLUMN, _BOUND = whole(0, limits.WIDTH), or_unset(NUMBER, "none")
_EXACT_NUMBER = Kind(NUMBER.description, NUMBER.accepts)  # a whole one stays whole


def _own_list(operand: Type) -> Ids:
    """Ids that are made from a list have that list's tokens, so only it can be shortened."""
    tokens = tokens_of(operand)
    if isinstance(operand, Index) and operand.ids != tokens:
        help = "shorten the list first, as in `hash_cross(last(history), user, n = 100)`"
        raise ShapeError("cannot shorten ids that are made from a list", 0, help)
    return tokens


def arithmetic(operands: Sequence[Type], options: Options) -> Type:
    found = [vector(operands, n) for n, x in enumerate(operands) if not isinstance(x, Number)]
    widths = [operand.width for operand in found]
    if len(wide := list(dict.fromkeys(width for width in widths if width > 1))) > 1:
        message = f"needs equal widths, or a width of 1, but has {wide[0]} and {wide[1]}"
        raise ShapeError(message, len(operands) - 1)
    return Vector(max(widths), found[0].tokens)


def comparison(operands: Sequence[Type], options: Options) -> Type:
    if not any(isinstance(operand, Index) for operand in operands):
        return arithmetic(operands, options)
    for place, other in enumerate(operands):
        is_whole = isinstance(other, Number) and other.value % 1 == 0
        if isinstance(other, Number) and abs(other.value) > limits.INTEGER:
            raise ShapeError("compares ids with a number that no id can be", place)
        if not (is_whole or isinstance(other, Index)):
            shown = f"`{other.value}`" if isinstance(other, Number) else describe(other)
            raise ShapeError(f"compares ids with ids and whole numbers, but this is {shown}", place)
    return Vector(1, operands[0].tokens or operands[1].tokens)


def clamp(operands: Sequence[Type], options: Options) -> Type:
    low, high = cast(float | None, options["min"]), cast(float | None, options["max"])
    if low is None and high is None:
        raise ShapeError("needs a `min`, a `max` or both", None)
    if low is not None and high is not None and low > high:
        raise ShapeError(f"has its bounds out of order: `min` is {low:g} and `max` {high:g}", None)
    return vector(operands)


def columns(operands: Sequence[Type], options: Options) -> Type:
    whole, start, stop = vector(operands), cast(int, options["start"]), cast(int, options["stop"])
    help = "it takes the columns from `start` up to, but not including, `stop`"
    if start >= stop:
        raise ShapeError(f"needs `start` below `stop`, but they are {start} and {stop}", None, help)
    if stop > whole.width:
        raise ShapeError(f"stops at {stop}, but this has width {whole.width}", 0, help)
    return Vector(stop - start, whole.tokens)


def softmax(operands: Sequence[Type], options: Options) -> Type:
    found = vector(operands)
    if options["over"] == "tokens":
        tokens_of(found)
    elif found.width == 1 and found.tokens:
        help = "for weights over each list's tokens, add `over = tokens`"
        raise ShapeError("over a width of 1 is always 1", 0, help)
    return found


def length(operands: Sequence[Type], options: Options) -> Type:
    tokens_of(operands[0])
    return Vector(1)


def pool(operands: Sequence[Type], options: Options) -> Type:
    width = vector(operands).width
    tokens_of(operands[0])
    return Vector(width)


def last(operands: Sequence[Type], options: Options) -> Type:
    if isinstance(operands[0], Index):
        return Index(replace(_own_list(operands[0]), last=True))
    return pool(operands, options)


def drop(first: int, last: int) -> Rule:
    def rule(operands: Sequence[Type], options: Options) -> Type:
        old = _own_list(operands[0])
        new = Ids(old.input, old.drop_first + first, old.drop_last + last)
        if isinstance(operands[0], Index):
            return Index(new, new)
        return Vector(vector(operands).width, new)

    return rule


def bucketize(operands: Sequence[Type], options: Options) -> Type:
    """An operation that makes ids gives only their tokens, as a vector's."""
    found, bounds = operands[0], cast(tuple[float, ...], options["bounds"])
    if not isinstance(found, Index) and vector(operands).width != 1:
        raise ShapeError(f"needs one value to place, but this is {describe(found)}")
    for low, high in pairwise(bounds):
        if low >= high:
            message = f"has its bounds out of order: `{low}` is followed by `{high}`"
            raise ShapeError(message, None, "each bound must be above the one before")
    if isinstance(found, Index) and any(x % 1 or abs(x) > limits.INTEGER for x in bounds):
        raise ShapeError("compares ids with its bounds, which must be whole numbers", None)
    return Vector(1, found.tokens)


def hash_cross(operands: Sequence[Type], options: Options) -> Type:
    for place, found in enumerate(operands):
        if not isinstance(found, Index):
            help = "`bucketize` makes an id of a `float` input"
            raise ShapeError(f"needs ids, but this is {describe(found)}", place, help)
    return Vector(1, next((found.tokens for found in operands if found.tokens), None))


def concat(operands: Sequence[Type], options: Options) -> Type:
    return Vector(sum(operand.width for operand in vectors(operands)), operands[0].tokens)


def pairs(operands: Sequence[Type], options: Options) -> Type:
    return Vector(len(operands) * (len(operands) - 1) // 2, equal_vectors(operands).tokens)


ALL = (
    # Nodes that the checker makes, with their types. No program calls them by name.
    Operation("input", role="implicit"),  # the float or floats input options["name"]
    Operation("number", role="implicit"),  # `type.value`; only ever an operand of an operator
    Operation("ids", role="implicit"),  # `type.ids`: a whole id expression, with no arguments
    Operation("lookup", ("ids",), role="implicit"),  # rows of the table options["table"]
    Operation("broadcast", _X, role="implicit", copies=True),  # x, over `type.tokens`
    Operation("full_like", _X, role="implicit"),  # options["value"], in the shape of x
    Operation("constant", role="implicit"),  # options["value"], for each sample
    # The rows of options["table"] that a step draws: options["count"] of them, or with None all.
    Operation("negatives", role="implicit"),
    # An operand of width 1 spreads over the other's width. At most one is a number.
    *(Operation(op, _AB, arithmetic, role="operator") for op in ("add", "sub", "mul", "div")),
    Operation("neg", _X, role="operator"),
    *(
        Operation(op, _AB, comparison, role="operator", compares=True, passes_gradient=False)
        for op in COMPARISONS.values()
    ),
    Operation("where", ("c", "a", "b"), arithmetic, has_condition=True),
    # On ids, `last` and the drops fold into an `ids` node, so these nodes are always of vectors.
    Operation("sum", _X, pool, pooling="sum"),
    Operation("mean", _X, pool, pooling="mean"),
    Operation("max", _X, pool),
    Operation("length", ("list",), length, reads_lengths=True),
    Operation("last", _X, last),
    Operation("drop_first", _X, drop(1, 0), mixes_tokens=True),
    Operation("drop_last", _X, drop(0, 1)),
    # These become `ids` nodes too, which keep their operands as arguments. See `Nodes._derived`.
    Operation(
        "bucketize",
        ("input",),
        bucketize,
        (Option("bounds", list_of(_EXACT_NUMBER, 1, limits.LIST_LENGTH)),),
        id_count=lambda options: len(cast(tuple[float, ...], options["bounds"])) + 1,
    ),
    Operation(
        "hash_cross",
        _AB,
        hash_cross,
        (Option("n", whole(1, limits.ROWS)),),
        variadic=True,
        id_count=lambda options: cast(int, options["n"]),
    ),
    Operation("concat", ("a",), concat, variadic=True, copies=True),
    Operation("slice", _X, columns, (Option("start", _COLUMN), Option("stop", _COLUMN))),
    Operation("dot", _AB, one_of_equals),
    Operation("dot_interaction", _AB, pairs, variadic=True),
    Operation("fm", _AB, one_of_equals, variadic=True),
    *(Operation(op, _X) for op in ("relu", "sigmoid", "tanh", "gelu", "silu", "log1p")),
    *(Operation(op, _X) for op in ("exp", "log", "sqrt", "abs", "softplus", "normalize")),
    Operation("stop_gradient", _X, passes_gradient=False),
    Operation("clamp", _X, clamp, (Option("min", _BOUND, None), Option("max", _BOUND, None))),
    Operation(
        "softmax",
        _X,
        softmax,
        (Option("over", choice("width", "tokens"), "width"),),
        mixes_tokens=True,
    ),
)
