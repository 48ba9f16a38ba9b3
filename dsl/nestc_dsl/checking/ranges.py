"""Expands `name{1..26}`, so that the rest of the checker never meets a range.

A statement whose name has a range is repeated, and every range in it advances with that one.
Any other range repeats the nearest argument of an operation that takes any number of them,
or else the `loss` that it is in.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from nestc_dsl import limits
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError, either, quote
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Argument, Expression, Name, Statement

_VARIADIC = tuple(name for name, operation in OPERATIONS.items() if operation.variadic)


class Ranges:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._terms = 0

    def expand(self, statement: Statement) -> list[Statement]:
        if statement.name.bounds and statement.keyword not in ("train", "schedule"):
            copies = self._repeat([statement.name, statement.value])
            return [Statement(statement.keyword, cast(Name, name), value) for name, value in copies]
        value = self._expand_arguments(statement.value)
        if statement.keyword == "loss":
            return [replace(statement, value=copy) for (copy,) in self._repeat([value])]
        if statement.name.bounds:
            raise ProgramError("a setting cannot have a range", statement.name.span)
        return [replace(statement, value=value)]

    def _expand_arguments(self, expression: Expression) -> Expression:
        expression = syntax.map_children(expression, self._expand_arguments)
        if not isinstance(expression, syntax.Call) or expression.function.text not in _VARIADIC:
            return expression
        arguments: list[Argument] = []
        for argument in expression.arguments:
            copies = [[argument.value]] if argument.keyword else self._repeat([argument.value])
            arguments += [Argument(argument.keyword, copy) for (copy,) in copies]
        return replace(expression, arguments=tuple(arguments))

    def _repeat(self, parts: Sequence[Expression]) -> list[Sequence[Expression]]:
        """The parts once for each step of the ranges in them, or just once if there are none."""
        terms = [term for part in parts for term in syntax.walk(part)]
        ranged = [term for term in terms if isinstance(term, Name) and term.bounds]
        if not ranged:
            return [parts]
        steps = {id(name): self._numbers(name) for name in ranged}
        count = len(steps[id(ranged[0])])
        for name in ranged:
            if len(steps[id(name)]) != count:
                raise _unequal(ranged[0], count, name, len(steps[id(name)]))
        self._spend(count * len(terms), ranged[0])

        def at(step: int, term: Expression) -> Expression:
            if isinstance(term, Name) and term.bounds:
                number = str(steps[id(term)][step]).zfill(_padding(term.bounds[0]))
                return Name(term.text + number, term.span)
            return syntax.map_children(term, lambda child: at(step, child))

        return [[at(step, part) for part in parts] for step in range(count)]

    def _numbers(self, name: Name) -> range:
        low, high = (self._bound(bound) for bound in name.bounds or ())
        if low > high:
            raise ProgramError(f"this range is empty: it runs from {low} to {high}", name.span)
        if high - low >= limits.RANGE_LENGTH:
            cause = f"this range is too long: the limit is {limits.RANGE_LENGTH:,} names"
            raise ProgramError(cause, name.span)
        return range(low, high + 1)

    def _bound(self, bound: Expression) -> int:
        value = self._constants.number(bound)
        if value < 0 or value != int(value):
            cause = f"a range's bound must be a whole number, 0 or more, but this is {value}"
            raise ProgramError(cause, bound.span)
        return int(value)

    def _spend(self, terms: int, name: Name) -> None:
        self._terms += terms
        if self._terms > limits.EXPANSION:
            cause = f"the program's ranges expand too far: the limit is {limits.EXPANSION:,} terms"
            raise ProgramError(cause, name.span)


def nothing_to_repeat(name: Name) -> ProgramError:
    return ProgramError(
        "this range has nothing to repeat",
        name.span,
        "a range repeats a statement whose name has one too, or an argument of "
        + either(f"`{operation}`" for operation in _VARIADIC),
    )


def _padding(low: Expression) -> int:
    """`c{01..26}` keeps its zeros, as in a shell."""
    text = low.span.text
    return len(text) if text.isdigit() and text.startswith("0") else 0


def _unequal(first: Name, count: int, other: Name, other_count: int) -> ProgramError:
    return ProgramError(
        f"these ranges advance together, but {quote(first.span)} has {count} names "
        f"and {quote(other.span)} has {other_count}",
        other.span,
    )
