"""`like = NAME`, by which an operation uses the parameters of an earlier statement."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from nestc_dsl.checking.arguments import split_arguments
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError, nearest, quote
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.operations.record import Operation
from nestc_dsl.parsing.syntax import Call, Expression, Name
from nestc_dsl.program import Node, Vector


def take_like(
    operation: Operation, call: Call, constants: Constants
) -> tuple[Call, Expression | None]:
    """The call without its `like`, and that. A constant `like` is for a module's constructor."""
    like = {name.text: value for name, value in split_arguments(call)[1]}.get("like")
    if like is None:
        return call, None
    if not operation.has_parameters:
        raise ProgramError(f"`{operation.spelling}` has no parameters to share", like.span)
    if operation.open_keywords and not (
        isinstance(like, Name) and not constants.resolves(like.text)
    ):
        return call, None
    return replace(call, arguments=tuple(a for a in call.arguments if a.value is not like)), like


def find_owner(like: Expression, operation: Operation, layers: Mapping[str, Node]) -> Node:
    """`layers` has each earlier statement's operation with parameters."""
    if not isinstance(like, Name) or like.text not in layers:
        cause = f"`like` needs an earlier statement with parameters, but {quote(like.span)} is not"
        alike = [name for name, layer in layers.items() if layer.op == operation.name]
        raise ProgramError(f"{cause} one", like.span, nearest(like.span.text, alike))
    owner = layers[like.text]
    if owner.op != operation.name:
        cause = f"`{operation.name}` cannot use the parameters of `{like.text}`, which is a"
        raise ProgramError(f"{cause} `{owner.op}`", like.span)
    return owner


def check_alike(node: Node, owner: Node, like: Expression) -> None:
    """One module serves both, so they must agree in all that it was built with."""
    for found, wanted in zip(_traits(node), _traits(owner), strict=True):
        if found != wanted:
            cause = f"`like` needs the same shape, but this has {found} and {quote(like.span)} has"
            raise ProgramError(f"{cause} {wanted}", like.span, _defined(owner))
    longest, positions = (  # a candidate takes the position after the longest history
        cast(int, each.options.get("longest", 0)) + ("candidates" in each.options)
        for each in (node, owner)
    )
    if longest > positions:
        cause = f"this list has up to {longest} tokens, but {quote(like.span)} has positions for"
        raise ProgramError(f"{cause} {positions}", like.span, _defined(owner))


def _traits(node: Node) -> list[str]:
    operation = OPERATIONS[node.op]
    options = (*operation.leading, *operation.options)
    traits = [f"`{o.name} = {_spell(node.options[o.name])}`" for o in options]
    if operation.open_keywords:
        pairs = cast(tuple[tuple[str, object], ...], node.options["keywords"])
        keywords = ", ".join(sorted(f"{name} = {_spell(value)}" for name, value in pairs))
        return [*traits, f"`{keywords}`" if keywords else "no other keywords"]
    given = operation.optional[: len(node.operands) - len(operation.operands)]
    traits += [f"`{name}`" if name in given else f"no `{name}`" for name in operation.optional]
    return [f"an input of width {cast(Vector, node.args[0].type).width}", *traits]


def _spell(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def _defined(owner: Node) -> str:
    return f"`{owner.statement}` is on line {owner.span.line}"
