"""Shape rules: the type of an operation's result, from its operands' types and its options.

Operands arrive with their lists already matched, unless the operation does not broadcast.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias, cast

from nestc_dsl import limits
from nestc_dsl.program import Ids, Index, Number, Options, Type, Vector

Rule: TypeAlias = Callable[[Sequence[Type], Options], Type]


class ShapeError(Exception):
    """A rule's refusal of one operand or, with None, of the call. It follows the call's name."""

    def __init__(self, message: str, operand: int | None = 0, help: str | None = None) -> None:
        super().__init__(message)
        self.operand = operand
        self.help = help


def describe(found: Type) -> str:
    if isinstance(found, Number):
        return "a number"
    if isinstance(found, Index):
        return "a list of ids" if found.tokens else "one id a sample"
    return f"a vector of width {found.width} for each {'token' if found.tokens else 'sample'}"


def vector(operands: Sequence[Type], place: int = 0) -> Vector:
    found = operands[place]
    if not isinstance(found, Vector):
        help = "look ids up in a table, as in `TABLE[ids]`" if isinstance(found, Index) else None
        raise ShapeError(f"needs a vector here, but this is {describe(found)}", place, help)
    return found


def vectors(operands: Sequence[Type]) -> list[Vector]:
    return [vector(operands, place) for place in range(len(operands))]


def _equal_vectors(operands: Sequence[Type]) -> Vector:
    first, *others = vectors(operands)
    for place, other in enumerate(others, 1):
        if other.width != first.width:
            message = f"needs equal widths, but has {first.width} and then {other.width}"
            raise ShapeError(message, place)
    return first


def _list_of(operand: Type) -> Ids:
    if operand.tokens is None:
        raise ShapeError(f"needs a list of tokens, but this is {describe(operand)}")
    return operand.tokens


def _own_list(operand: Type) -> Ids:
    """Ids that are made from a list have that list's tokens, so only it can be shortened."""
    tokens = _list_of(operand)
    if isinstance(operand, Index) and operand.ids != tokens:
        help = "shorten the list first, as in `hash_cross(last(history), user, n = 100)`"
        raise ShapeError("cannot shorten ids that are made from a list", 0, help)
    return tokens


def same(operands: Sequence[Type], options: Options) -> Type:
    return vector(operands)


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
        _list_of(found)
    elif found.width == 1 and found.tokens:
        help = "for weights over each list's tokens, add `over = tokens`"
        raise ShapeError("over a width of 1 is always 1", 0, help)
    return found


def length(operands: Sequence[Type], options: Options) -> Type:
    _list_of(operands[0])
    return Vector(1)


def pool(operands: Sequence[Type], options: Options) -> Type:
    width = vector(operands).width
    _list_of(operands[0])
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


def one_of_equals(operands: Sequence[Type], options: Options) -> Type:
    return Vector(1, _equal_vectors(operands).tokens)


def pairs(operands: Sequence[Type], options: Options) -> Type:
    return Vector(len(operands) * (len(operands) - 1) // 2, _equal_vectors(operands).tokens)


def linear(operands: Sequence[Type], options: Options) -> Type:
    return Vector(cast(int, options["n"]), vector(operands).tokens)


def mlp(operands: Sequence[Type], options: Options) -> Type:
    return Vector(cast(tuple[int, ...], options["widths"])[-1], vector(operands).tokens)


def module(operands: Sequence[Type], options: Options) -> Type:
    lists = [operand.tokens for operand in vectors(operands) if operand.tokens]
    if options["per"] == "token" and not lists:
        raise ShapeError("has `per = token`, but no argument is a list of tokens")
    return Vector(cast(int, options["out"]), lists[0] if options["per"] == "token" else None)


def cross_entropy(operands: Sequence[Type], options: Options) -> Type:
    logits, target = vector(operands), operands[1]
    if not isinstance(target, Index):
        help = "declare the class as `input NAME : id`"
        raise ShapeError(f"needs ids as its target, but this is {describe(target)}", 1, help)
    if logits.width < 2:
        help = "for one logit and a label of 0 or 1, use `bce`"
        raise ShapeError("needs a logit for each class, but this has width 1", 0, help)
    if logits.tokens and not target.tokens:
        raise ShapeError("has logits for each token, but one target for each sample", 1)
    return Vector(1, logits.tokens)


def against_target(operands: Sequence[Type], options: Options) -> Type:
    if isinstance(operands[1], Index):
        message = f"needs a vector as its target, but this is {describe(operands[1])}"
        raise ShapeError(message, 1, "declare the label as `input NAME : float`")
    return one_of_equals(operands, options)


def average(operands: Sequence[Type], options: Options) -> Type:
    return Vector(1, vector(operands).tokens)


def in_batch_softmax(operands: Sequence[Type], options: Options) -> Type:
    if _equal_vectors(operands).tokens:
        help = "pool a list first, with `mean`, `sum` or `last`"
        raise ShapeError("needs one vector a sample on each side, not a list's", None, help)
    return Vector(1)


def binary_metric(operands: Sequence[Type], options: Options) -> Type:
    width = vector(operands).width
    if width != 1:
        raise ShapeError(f"needs one logit, but this has width {width}")
    return against_target(operands, options)
