"""Shape rules of the sequence blocks, sampled softmax, the ranking metrics and `top_k`."""

from collections.abc import Sequence
from typing import cast

from nestc_dsl.program import Index, Options, Type, Vector
from nestc_dsl.shapes import ShapeError, describe, vector


def block(operands: Sequence[Type], options: Options) -> Type:
    tokens = vector(operands)
    if tokens.tokens is None:
        raise ShapeError(f"needs a list of tokens, but this is {describe(tokens)}")
    if tokens.width % cast(int, options["heads"]):
        raise ShapeError(f"cannot split a width of {tokens.width} over {options['heads']} heads")
    if len(operands) > 1:
        help = "declare `input NAME : ids(max = n)`: a float32 cannot hold epoch seconds"
        _list_of_ids(operands, 1, "timestamps", help)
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


def sampled_softmax(operands: Sequence[Type], options: Options) -> Type:
    """Of a state, the targets' ids, their rows, and the rows drawn."""
    state = _query(operands)
    if state.tokens and not operands[1].tokens:
        help = "use `last(state)`, or a list of targets such as `drop_first(history)`"
        raise ShapeError("has a state for each token, but one target for each sample", 1, help)
    return Vector(1, state.tokens)


def ranking(operands: Sequence[Type], options: Options) -> Type:
    """Of a query, the target's id, its row, and perhaps the ids to exclude."""
    _query(operands)
    for place, noun in enumerate(("query", "target")):
        if operands[place].tokens:
            message = f"needs one {noun} a sample, but this is {describe(operands[place])}"
            raise ShapeError(message, place, "take the list's `last(...)`")
    if len(operands) > 3:
        _list_of_ids(operands, 3, "ids to `exclude`")
    return Vector(1)


def top_k(operands: Sequence[Type], options: Options) -> Type:
    """Of a query, and perhaps the ids to exclude."""
    k, rows = cast(int, options["k"]), cast(int | None, options["rows"])
    if _query(operands, cast(int, options["dim"])).tokens:
        message = f"needs one query a sample, but this is {describe(operands[0])}"
        raise ShapeError(message, 0, "take the list's `last(...)`")
    if rows is not None and k > rows:
        raise ShapeError(f"asks for {k:,} ids, but `{options['table']}` has {rows:,} rows", None)
    if len(operands) > 1:
        _list_of_ids(operands, 1, "ids to `exclude`")
    return Vector(k)


def _query(operands: Sequence[Type], dim: int | None = None) -> Vector:
    """The rows that it is compared with have the width `dim`, or else that of the third operand."""
    query, dim = vector(operands), dim or vector(operands, 2).width
    if query.width != dim:
        message = f"compares this, of width {query.width}, with rows of width {dim}"
        raise ShapeError(message, 0, f"project it with `linear(x, {dim})`")
    return query


def _list_of_ids(operands: Sequence[Type], place: int, noun: str, help: str | None = None) -> None:
    if not isinstance(operands[place], Index) or not operands[place].tokens:
        message = f"needs a list of {noun}, but this is {describe(operands[place])}"
        raise ShapeError(message, place, help)
