"""Finds the operation that a call names, and sorts its arguments into operands and options."""

from nestc_dsl.checking.arguments import (
    match_arguments,
    read_options,
    split_arguments,
    unknown_option,
)
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError, expected, nearest
from nestc_dsl.operations import OPERATIONS, Operation, Role
from nestc_dsl.parsing.syntax import Call, Expression, Name
from nestc_dsl.program import Constant, Options

_NOUNS: dict[Role, str] = {"function": "operation", "loss": "loss", "metric": "metric"}
_PLACES: dict[Role, str] = {
    "function": "an operation of the graph",
    "loss": "a loss",
    "metric": "a metric",
}


def find_operation(name: Name, role: Role) -> Operation:
    operation = OPERATIONS.get(name.text)
    if operation and operation.role == role:
        return operation
    known = [other.name for other in OPERATIONS.values() if other.role == role]
    if operation and operation.role in _PLACES:
        cause = f"`{name.text}` is {_PLACES[operation.role]}, not {_PLACES[role]}"
        raise ProgramError(cause, name.span, expected(known))
    cause = f"unknown {_NOUNS[role]} `{name.text}`"
    raise ProgramError(cause, name.span, nearest(name.text, known))


def bind(
    operation: Operation, call: Call, constants: Constants
) -> tuple[list[Expression], Options]:
    if operation.variadic:
        return _bind_variadic(operation, call, constants)
    options = [option.name for option in operation.options]
    given = match_arguments(call, [*operation.operands, *options, *operation.optional])
    if any(name not in given for name in operation.operands):
        raise _too_few(operation, call)
    operands = [given[name] for name in (*operation.operands, *operation.optional) if name in given]
    return operands, read_options(operation.options, given, constants, call.function)


def _bind_variadic(
    operation: Operation, call: Call, constants: Constants
) -> tuple[list[Expression], Options]:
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
            raise unknown_option(operation.name, name, known)
    signature = [*operation.leading, *operation.options]
    options = read_options(signature, given, constants, call.function)
    if operation.open_keywords:
        options["keywords"] = tuple(others)
    return positional[len(operation.leading) :], options


def _too_few(operation: Operation, call: Call) -> ProgramError:
    names = [*(option.name for option in operation.leading), *operation.operands]
    names += ["..."] if operation.variadic else [option.name for option in operation.options]
    help = f"it is written `{operation.name}({', '.join(names)})`"
    return ProgramError(f"too few arguments for `{operation.name}`", call.span, help)
