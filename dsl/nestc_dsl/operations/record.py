"""What the checker must know of an operation, and the pieces that shape rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nestc_dsl import limits
from nestc_dsl.options import Option, whole
from nestc_dsl.program import Ids, Index, Number, Options, Type, Vector

Rule: TypeAlias = Callable[[Sequence[Type], Options], Type]
"""The type of a result, from the operands' types and the options.

Operands arrive with their lists already matched, unless the operation does not broadcast.
"""
Role: TypeAlias = Literal["function", "operator", "loss", "metric", "output", "implicit"]
Target: TypeAlias = Literal["probability", "binary", "class"]
"""A label from 0 to 1; any number, which is cut at 0.5; or a class's id."""

WIDTH = whole(1, limits.WIDTH)
MIXES = (
    "it mixes samples, so its result would depend on how a batch is split over ranks and "
    "micro-batches; `group = n` makes it work on runs of n consecutive samples, never split"
)
GROUP = Option("group", whole(2, limits.BATCH), help=MIXES)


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


def equal_vectors(operands: Sequence[Type]) -> Vector:
    first, *others = vectors(operands)
    for place, other in enumerate(others, 1):
        if other.width != first.width:
            message = f"needs equal widths, but has {first.width} and then {other.width}"
            raise ShapeError(message, place)
    return first


def tokens_of(operand: Type) -> Ids:
    if operand.tokens is None:
        raise ShapeError(f"needs a list of tokens, but this is {describe(operand)}")
    return operand.tokens


def need_list_of_ids(
    operands: Sequence[Type], place: int, noun: str, help: str | None = None
) -> None:
    if not isinstance(operands[place], Index) or not operands[place].tokens:
        message = f"needs a list of {noun}, but this is {describe(operands[place])}"
        raise ShapeError(message, place, help)


def same(operands: Sequence[Type], options: Options) -> Type:
    return vector(operands)


def one_of_equals(operands: Sequence[Type], options: Options) -> Type:
    return Vector(1, equal_vectors(operands).tokens)


@dataclass(frozen=True)
class Keyword:
    """An optional operand, given by name, with one value for each sample or token of the result."""

    name: str
    holds: Literal["float", "id"] = "float"
    inputs_only: bool = False  # it may depend on no weight, and on nothing random


@dataclass(frozen=True)
class Operation:
    """A call is written as the `leading` options, the operands, then the other options."""

    name: str
    operands: tuple[str, ...] = ()
    shape: Rule = same
    options: tuple[Option, ...] = ()
    role: Role = "function"
    leading: tuple[Option, ...] = ()
    optional: tuple[str, ...] = ()  # operands that may be left out, written after the options
    keywords: tuple[Keyword, ...] = ()
    written: str | None = None  # its name in programs, if an operation of another role has it too
    variadic: bool = False  # any number of operands may follow those named
    broadcasts: bool = True  # if any operand is for each token, the others are made so
    open_keywords: bool = False  # other keywords become options["keywords"]: (name, value) pairs
    pooling: Literal["sum", "mean"] | None = None  # straight over a lookup, the table does it
    target: Target | None = None  # what the second operand is
    fills_target: bool = False  # a number as the last operand becomes a `full_like` of the first
    has_condition: bool = False  # a number as the first operand becomes a `constant`
    compares: bool = False  # its operands may be ids
    reads_lengths: bool = False  # of its operand, and nothing else, so that becomes an `ids` node
    id_count: Callable[[Options], int] | None = None  # it makes new ids, below this, from inputs
    passes_gradient: bool = True
    copies: bool = False  # its result holds every value of its operands, unchanged
    scores_table: bool = False  # the second operand is a table, and any third its target ids
    has_positions: bool = False  # options["longest"] is the `max` of the first operand's list
    has_parameters: bool = False  # then it takes `like = NAME`
    is_random: bool = False
    mixes_tokens: bool = False  # a token's result may depend on others, unless `over = width`
    best: Literal["max", "min", "one"] | None = None  # of a metric's values; if None, users say

    @property
    def spelling(self) -> str:
        return self.written or self.name
