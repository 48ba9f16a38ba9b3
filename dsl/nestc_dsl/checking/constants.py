"""The program's constants, and `--set KEY=VALUE`, which replaces a constant or a setting."""

from collections.abc import Collection, Iterator, Mapping

from nestc_dsl import limits
from nestc_dsl.arithmetic import calculate
from nestc_dsl.errors import ProgramError, did_you_mean, nearest, quote
from nestc_dsl.options import as_number
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.parser import parse_expression, source_of
from nestc_dsl.parsing.syntax import Expression, Name
from nestc_dsl.program import Constant
from nestc_dsl.settings import BLOCKS
from nestc_dsl.source import Span

_WORDS: dict[str, Constant] = {"true": True, "false": False, "none": None}
_WORDS |= {word.title(): value for word, value in _WORDS.items()}


class Constants:
    """Constants may be declared in any order, so each is folded when it is first needed."""

    def __init__(self) -> None:
        self._definitions: dict[str, Expression] = {}
        self._values: dict[str, Constant] = {}
        self.variables: set[str] = set()  # the program's other names, for a better refusal

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def define(self, name: str, definition: Expression) -> None:
        self._definitions[name] = definition

    def resolves(self, name: str) -> bool:
        return name in self or (name in _WORDS and name not in self.variables)

    def fold(self, expression: Expression) -> Constant:
        match expression:
            case syntax.Literal(value):
                return value
            case Name():
                return self._named(expression)
            case syntax.Items():
                return self._list(expression)
            case syntax.Negative(operand):
                return -self.number(operand)
            case syntax.Chain((first, *others), signs):
                total = self.number(first)
                for sign, other in zip(signs, others, strict=True):
                    total = calculate(sign, total, self.number(other), first.span.to(other.span))
                return total
        raise _not_constant(expression.span)

    def number(self, expression: Expression) -> float:
        found = as_number(self.fold(expression))
        if found is None:
            cause = f"expected a number, but found {quote(expression.span)}"
            raise ProgramError(cause, expression.span)
        return found

    def _list(self, written: syntax.Items) -> Constant:
        if len(written.items) > limits.LIST_LENGTH:
            cause = f"this list is too long: the limit is {limits.LIST_LENGTH:,} values"
            raise ProgramError(cause, written.span)
        values = tuple(map(self.fold, written.items))
        for item, value in zip(written.items, values, strict=True):
            if isinstance(value, tuple):
                raise ProgramError("a list cannot hold a list", item.span)
        return values

    def _named(self, name: Name) -> Constant:
        if name.bounds:
            raise ProgramError("a range cannot stand here", name.span)
        if name.text in self:
            self._settle(name.text)
            return self._values[name.text]
        if self.resolves(name.text):
            return _WORDS[name.text]
        if name.text in self.variables:
            raise _not_constant(name.span)
        raise ProgramError(
            f"unknown constant `{name.text}`", name.span, did_you_mean(name.text, self)
        )

    def _settle(self, name: str) -> None:
        """Folds a constant after those that it uses, without recursion: chains may be long."""
        path = {} if name in self._values else {name: self._unsettled(name)}
        while path:
            current = next(reversed(path))
            used = next(path[current], None)
            if used is None:
                self._values[current] = self.fold(self._definitions[current])
                path.popitem()
            elif used.text in path:
                raise ProgramError(f"`{used.text}` is defined in terms of itself", used.span)
            else:
                path[used.text] = self._unsettled(used.text)

    def _unsettled(self, name: str) -> Iterator[Name]:
        for part in syntax.walk(self._definitions[name]):
            if isinstance(part, Name) and part.text in self and part.text not in self._values:
                yield part


def _not_constant(span: Span) -> ProgramError:
    return ProgramError(f"a constant is needed here, but {quote(span)} is not one", span)


class Overrides:
    """A bare key names a constant if there is one; `train.batch` always names the setting."""

    def __init__(self, texts: Mapping[str, str], origin: str) -> None:
        self._origin = origin  # what diagnostics call the place where they were given
        self.texts = {key.strip(): str(text) for key, text in texts.items()}
        self._unused = dict(self.texts)

    def take(self, key: str) -> Expression | None:
        if key not in self._unused:
            return None
        source = source_of(self._origin, f"{key}={self._unused.pop(key)}")
        return parse_expression(source, len(key) + 1)

    def take_block(self, block: str) -> dict[str, Expression]:
        found = {}
        for name in BLOCKS[block]:
            for key in (name, f"{block}.{name}"):
                if value := self.take(key):
                    found[name] = value
        return found

    def check_all_taken(self, constants: Collection[str]) -> None:
        for key, text in self._unused.items():
            known = [*constants, *(name for names in BLOCKS.values() for name in names)]
            span = Span(source_of(self._origin, f"{key}={text}"), 0, len(key))
            raise ProgramError(
                f"no constant or setting is named `{key}`", span, nearest(key, known)
            )
