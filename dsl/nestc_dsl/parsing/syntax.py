"""The syntax tree. Only brackets deepen it, so walking it by recursion is safe."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from nestc_dsl.source import Span


@dataclass(frozen=True)
class Literal:
    value: int | float | str
    span: Span


@dataclass(frozen=True)
class Name:
    """`text`, or `text{low..high}` if it has bounds."""

    text: str
    span: Span
    bounds: "tuple[Expression, Expression] | None" = None


@dataclass(frozen=True)
class Items:
    items: "tuple[Expression, ...]"
    span: Span


@dataclass(frozen=True)
class Negative:
    operand: "Expression"
    span: Span


@dataclass(frozen=True)
class Chain:
    """`a + b - c`, from left to right, with an operator's span between each two operands."""

    operands: "tuple[Expression, ...]"
    operators: tuple[Span, ...]
    span: Span


@dataclass(frozen=True)
class Lookup:
    table: Name
    ids: "Expression"
    span: Span


@dataclass(frozen=True)
class Argument:
    keyword: Name | None
    value: "Expression"


@dataclass(frozen=True)
class Call:
    function: Name
    arguments: tuple[Argument, ...]
    span: Span


Expression: TypeAlias = Literal | Name | Items | Negative | Chain | Lookup | Call


@dataclass(frozen=True)
class Statement:
    """A declaration, or an entry of a block, whose keyword it takes.

    A table's value is a call of `table`, and a pipeline's is its name. A loss's name may be empty.
    """

    keyword: str
    name: Name
    value: Expression


def children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Items(items) | Chain(items):
            return items
        case Negative(operand):
            return (operand,)
        case Lookup(table, ids):
            return table, ids
        case Call(_, arguments):
            return tuple(argument.value for argument in arguments)
    return ()


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and all within it, in the order written."""
    pending = [expression]
    while pending:
        yield (found := pending.pop())
        pending += reversed(children(found))


def map_children(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    match expression:
        case Items(items, span):
            return Items(tuple(map(change, items)), span)
        case Chain(operands, operators, span):
            return Chain(tuple(map(change, operands)), operators, span)
        case Negative(operand, span):
            return Negative(change(operand), span)
        case Lookup(table, ids, span):
            name = change(table)
            assert isinstance(name, Name)
            return Lookup(name, change(ids), span)
        case Call(function, arguments, span):
            return Call(function, tuple(replace(a, value=change(a.value)) for a in arguments), span)
    return expression
