"""Turns lark's tree into the syntax tree. Each method is a rule of grammar.lark."""

from dataclasses import replace
from typing import cast

from lark import Token, v_args
from lark.visitors import Transformer_NonRecursive

from nestc_dsl.arithmetic import read_number
from nestc_dsl.errors import ProgramError
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Argument, Expression, Name, Statement
from nestc_dsl.parsing.tokens import span_of
from nestc_dsl.source import Source, Span


@v_args(inline=True)
class Builder(Transformer_NonRecursive[Token, object]):
    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._source = source

    def program(self, *groups: list[Statement]) -> list[Statement]:
        return [statement for group in groups for statement in group]

    def pipeline(self, keyword: Token, name: Token) -> list[Statement]:
        return self.definition(keyword, self.name(name), self.name(name))

    def definition(self, keyword: Token, name: Name, value: Expression) -> list[Statement]:
        return [Statement(keyword.value, name, value)]

    def table(
        self, keyword: Token, name: Name, arguments: tuple[Argument, ...], close: Token
    ) -> list[Statement]:
        call = syntax.Call(self.name(keyword), arguments, self._span(keyword, close))
        return self.definition(keyword, name, call)

    def loss(self, keyword: Token, value: Expression) -> list[Statement]:
        return self.definition(keyword, Name("", self._span(keyword)), value)

    def block(self, keyword: Token, *entries: tuple[Name, Expression]) -> list[Statement]:
        return [Statement(keyword.value, name, value) for name, value in entries]

    def entry(self, name: Name, value: Expression) -> tuple[Name, Expression]:
        return name, value

    def expression(self, *parts: Expression | Token) -> Expression:
        if len(parts) > 3:
            help = "multiply two of them, as in `(a < x) * (x < b)`"
            raise ProgramError("comparisons cannot be chained", self._span(parts[3]), help)
        return self.sum(*parts)

    def sum(self, *parts: Expression | Token) -> Expression:
        operands = cast(tuple[Expression, ...], parts[::2])
        operators = tuple(self._span(sign) for sign in parts[1::2])
        return syntax.Chain(operands, operators, self._span(parts[0], parts[-1]))

    product = power = sum

    def signed(self, *parts: Expression | Token) -> Expression:
        operand = cast(Expression, parts[-1])
        if parts[:-1].count("-") % 2 == 0:
            return operand
        return syntax.Negative(operand, self._span(parts[0], operand))

    def number(self, token: Token) -> Expression:
        span = self._span(token)
        return syntax.Literal(read_number(span), span)

    def string(self, token: Token) -> Expression:
        return syntax.Literal(token.value[1:-1], self._span(token))

    def name(self, word: Token, *rest: Expression | Token) -> Name:
        if not rest:
            return Name(word.value, self._span(word))
        bounds = cast(tuple[Expression, Expression], rest[:2])
        return Name(word.value, self._span(word, rest[-1]), bounds)

    def lookup(self, table: Name, _: Token, ids: Expression, close: Token) -> Expression:
        return syntax.Lookup(table, ids, self._span(table, close))

    def call(
        self, function: Token, _: Token, arguments: tuple[Argument, ...], close: Token
    ) -> Expression:
        return syntax.Call(self.name(function), arguments, self._span(function, close))

    def items(self, *parts: Expression | Token) -> Expression:
        items = cast(tuple[Expression, ...], parts[1:-1])
        return syntax.Items(items, self._span(parts[0], parts[-1]))

    def group(self, open_: Token, inner: Expression, close: Token) -> Expression:
        return replace(inner, span=self._span(open_, close))

    def arguments(self, *arguments: Argument) -> tuple[Argument, ...]:
        return arguments

    def argument(self, *parts: Expression | Token) -> Argument:
        keyword = self.name(parts[0]) if isinstance(parts[0], Token) else None
        return Argument(keyword, cast(Expression, parts[-1]))

    def _span(self, first: Expression | Token, last: Expression | Token | None = None) -> Span:
        span = span_of(first, self._source) if isinstance(first, Token) else first.span
        return span if last is None else span.to(self._span(last))
