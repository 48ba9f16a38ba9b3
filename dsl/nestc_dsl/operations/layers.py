"""The operations that hold weights or draw at random: layers, sequence blocks and modules."""

import re
from collections.abc import Sequence
from typing import cast

from nestc_dsl import limits
from nestc_dsl.operations.record import (
    GROUP,
    WIDTH,
    Operation,
    ShapeError,
    describe,
    need_list_of_ids,
    tokens_of,
    vector,
    vectors,
)
from nestc_dsl.options import (
    BELOW_ONE,
    FRACTION,
    POSITIVE,
    Kind,
    Option,
    choice,
    list_of,
    whole,
)
from nestc_dsl.program import Index, Options, Type, Vector

_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{_IDENTIFIER}(\.{_IDENTIFIER})*"
_PATH = Kind(
    'a string of the form "package.module:Class"',
    lambda value: isinstance(value, str) and bool(re.fullmatch(f"{_DOTTED}:{_DOTTED}", value)),
)
_EPS = Option("eps", POSITIVE, 1e-5)
_BLOCK = (
    Option("layers", whole(1, limits.LAYERS), 1),
    Option("heads", WIDTH, 1),
    Option("dropout", BELOW_ONE, 0.0),
)
_HIDDEN = Option("hidden", WIDTH, None)
_X = ("x",)


def linear(operands: Sequence[Type], options: Options) -> Type:
    return Vector(cast(int, options["n"]), vector(operands).tokens)


def mlp(operands: Sequence[Type], options: Options) -> Type:
    return Vector(cast(tuple[int, ...], options["widths"])[-1], vector(operands).tokens)


def block(operands: Sequence[Type], options: Options) -> Type:
    tokens = vector(operands)
    tokens_of(tokens)
    if tokens.width % cast(int, options["heads"]):
        raise ShapeError(f"cannot split a width of {tokens.width} over {options['heads']} heads")
    if len(operands) > 1:
        help = "declare `input NAME : ids(max = n)`: a float32 cannot hold epoch seconds"
        need_list_of_ids(operands, 1, "timestamps", help)
    return tokens


def rank(operands: Sequence[Type], options: Options) -> Type:
    """Of the candidates, the block over the history, and perhaps the candidates' time."""
    candidates, history = vector(operands), vector(operands, 1)
    if candidates.tokens is None:
        help = "declare them as `ids(max = n)`, even if n is 1"
        raise ShapeError(f"needs a list of candidates, but this is {describe(candidates)}", 0, help)
    if candidates.width != history.width:
        message = f"has tokens of width {history.width}, but candidates of width {candidates.width}"
        raise ShapeError(message, 0, f"project them with `linear(x, {history.width})`")
    if len(operands) > 2 and (not isinstance(operands[2], Index) or operands[2].tokens):
        message = f"needs one timestamp a sample, but this is {describe(operands[2])}"
        raise ShapeError(message, 2, "declare `input NAME : id`")
    return candidates


def module(operands: Sequence[Type], options: Options) -> Type:
    lists = [operand.tokens for operand in vectors(operands) if operand.tokens]
    if options["per"] == "token" and not lists:
        raise ShapeError("has `per = token`, but no argument is a list of tokens")
    return Vector(cast(int, options["out"]), lists[0] if options["per"] == "token" else None)


ALL = (
    Operation("dropout", _X, options=(Option("p", BELOW_ONE, 0.5),), is_random=True),
    Operation("layer_norm", _X, options=(_EPS,), has_parameters=True),
    Operation(
        "batch_norm",
        _X,
        options=(GROUP, _EPS, Option("momentum", FRACTION, 0.1)),
        has_parameters=True,
    ),
    Operation("linear", _X, linear, (Option("n", WIDTH),), has_parameters=True),
    Operation(
        "mlp",
        _X,
        mlp,
        (Option("widths", list_of(WIDTH, 1, limits.LAYERS)),),
        has_parameters=True,
    ),
    Operation(
        "cross", _X, options=(Option("layers", whole(1, limits.LAYERS), 1),), has_parameters=True
    ),
    *(
        Operation(
            op,
            _X,
            block,
            _BLOCK if op == "hstu" else (*_BLOCK, _HIDDEN),
            optional=("times", "candidates", "now"),
            mixes_tokens=True,
            has_positions=True,
            has_parameters=True,
            is_random=True,
        )
        for op in ("transformer", "hstu", "fuxi")
    ),
    # A block that is given candidates has options["candidates"], and its value is the history's
    # keys and values. This node then ranks the candidates against those, perhaps at a time.
    Operation(
        "rank",
        ("candidates", "block"),
        rank,
        role="implicit",
        optional=("now",),
        broadcasts=False,
        mixes_tokens=True,
    ),
    # Operands arrive as they are. With `per = token` the result follows the first list among them.
    Operation(
        "module",
        ("a",),
        module,
        (Option("out", WIDTH), Option("per", choice("sample", "token"), "sample")),
        leading=(Option("path", _PATH),),
        variadic=True,
        broadcasts=False,
        open_keywords=True,
        mixes_tokens=True,
        has_parameters=True,
    ),
)
