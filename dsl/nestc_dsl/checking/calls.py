"""Finds the operation that a call names, and sorts its arguments into operands and options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nestc_dsl.checking.arguments import (
    match_arguments,
    read_options,
    split_arguments,
    unknown_option,
)
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError, expected, nearest
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.operations.record import Operation, Role
from nestc_dsl.parsing.syntax import Call, Expression, Name
from nestc_dsl.program import Constant, Options

_NOUNS: dict[Role, str] = {"function": "operation", "loss": "loss", "metric": "metric"}
_PLACES: dict[Role, str] = {
    "function": "an operation of the graph",
    "loss": "a loss",
    "metric": "a metric",
    "output": "an `output` of its own",
}
_BY_ROLE = {
    role: {each.spelling: each for each in OPERATIONS.values() if each.role == role}
    for role in _PLACES
}


class Arguments(NamedTuple):
    operands: list[Expression]
    keywords: Mapping[str, Expression]  # those of `Operation.keywords` that are given
    options: Options
    optional: tuple[str, ...] = ()  # the names of the optional operands, which come last


def find_operation(name: Name, role: Role) -> Operation:
    known = _BY_ROLE[role]
    if name.text in known:
        return known[name.text]
    for other, place in _PLACES.items():
        if name.text in _BY_ROLE[other]:
            cause = f"`{name.text}` is {place}, not {_PLACES[role]}"
            raise ProgramError(cause, name.span, expected(known))
    cause = f"unknown {_NOUNS[role]} `{name.text}`"
    raise ProgramError(cause, name.span, nearest(name.text, known))


def bind(operation: Operation, call: Call, constants: Constants, defaults: Options) -> Arguments:
    """`defaults` take the place of the options' own."""
    signature = (replace(o, default=defaults.get(o.name, o.default)) for o in operation.options)
    operation = replace(operation, options=tuple(signature))
    if operation.variadic:
        return _bind_variadic(operation, call, constants)
    options = [option.name for option in operation.options]
    keywords = [keyword.name for keyword in operation.keywords]
    given = match_arguments(call, [*operation.operands, *options, *operation.optional], keywords)
    if any(name not in given for name in operation.operands):
        raise _too_few(operation, call)
    return Arguments(
        [given[name] for name in (*operation.operands, *operation.optional) if name in given],
        {name: given[name] for name in keywords if name in given},
        read_options(operation.options, given, constants, call.function),
        tuple(name for name in operation.optional if name in given),
    )


def _bind_variadic(operation: Operation, call: Call, constants: Constants) -> Arguments:
    positional, keywords = split_arguments(call)
    if len(positional) < len(operation.leading) + len(operation.operands):
        raise _too_few(operation, call)
    given = {o.name: value for o, value in zip(operation.leading, positional, strict=False)}
    known = [option.name for option in operation.options]
    others: list[Constant] = []
    for name, value in keywords:
        if name.text in known:
            given[name.text] = value
        elif operation.open_keywords:
            others.append((name.text, constants.fold(value)))
        else:
            raise unknown_option(operation.spelling, name, known)
    signature = [*operation.leading, *operation.options]
    options = read_options(signature, given, constants, call.function)
    if operation.open_keywords:
        options["keywords"] = tuple(others)
    return Arguments(positional[len(operation.leading) :], {}, options)


def _too_few(operation: Operation, call: Call) -> ProgramError:
    names = [*(option.name for option in operation.leading), *operation.operands]
    names += ["..."] if operation.variadic else [option.name for option in operation.options]
    help = f"it is written `{operation.spelling}({', '.join(names)})`"
    return ProgramError(f"too few arguments for `{operation.spelling}`", call.span, help)
