"""Python expressions that lay themselves out as `ruff format` would.

A program's text reaches generated code only through `literal` or a `Namespace`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import IntEnum
from itertools import groupby

LINE_LENGTH = 100
_IMPORT_LENGTH = 88  # the default of import sorters, which accept a line broken sooner
INDENT = "    "
GENERATED = "nestc_runtime.generated"


class Binding(IntEnum):
    SUM = 1
    PRODUCT = 2
    UNARY = 3
    ATOM = 4


@dataclass(frozen=True)
class Import:
    module: str
    name: str | None = None  # None imports the module itself

    @property
    def local(self) -> str:
        return self.name or self.module


@dataclass(frozen=True)
class Expression:
    """Text on one line. Subclasses know where else it may break."""

    flat: str
    imports: frozenset[Import] = frozenset()
    binding: Binding = Binding.ATOM

    def lines(self, indent: str = "", head: str = "", tail: str = "") -> Iterator[str]:
        line = indent + head + self.flat + tail
        if len(line) <= LINE_LENGTH:
            yield line
        else:
            yield from self._broken(indent, head, tail)

    def _broken(self, indent: str, head: str, tail: str) -> Iterator[str]:
        yield indent + head + self.flat + tail


@dataclass(frozen=True, kw_only=True)
class _Brackets(Expression):
    opening: str
    items: Sequence[Expression]
    closing: str
    comma: str

    def _broken(self, indent: str, head: str, tail: str) -> Iterator[str]:
        yield indent + head + self.opening
        for item in self.items:
            yield from item.lines(indent + INDENT, tail=self.comma)
        yield indent + self.closing + tail


@dataclass(frozen=True, kw_only=True)
class _Labelled(Expression):
    """`keyword=value`, or `"key": value`."""

    label: str
    separator: str
    value: Expression

    def _broken(self, indent: str, head: str, tail: str) -> Iterator[str]:
        head = self.label + self.separator
        if self.separator == "=":
            yield from self.value.lines(indent, head, tail)
            return
        if len(f"{indent}{head}(") > LINE_LENGTH:
            yield from (indent + "(", indent + INDENT + self.label)
            head = "): "
        lines = list(self.value.lines(indent, head, tail))
        if len(lines[0]) > LINE_LENGTH:
            lines = [f"{indent}{head}(", *self.value.lines(indent + INDENT), f"{indent}){tail}"]
        yield from lines


@dataclass(frozen=True, kw_only=True)
class _Prose(Expression):
    """A string with spaces in it. A long word is left whole, as linters allow."""

    text: str

    def _broken(self, indent: str, head: str, tail: str) -> Iterator[str]:
        yield indent + head + "("
        room, piece = LINE_LENGTH - len(indent + INDENT), ""
        for character in self.text:
            if len(_quoted(piece + character)) > room:
                yield indent + INDENT + _quoted(piece)
                piece = ""
            piece += character
        yield from (indent + INDENT + _quoted(piece), indent + ")" + tail)


def imported(module: str, name: str | None = None) -> Expression:
    source = Import(module, name)
    return Expression(source.local, frozenset({source}))


def runtime(name: str) -> Expression:
    """`Name` or `namespace.name`, from the one module of the runtime that packages import."""
    return Expression(name, imported(GENERATED, name.partition(".")[0]).imports)


def attribute(owner: Expression, name: str) -> Expression:
    return Expression(f"{owner.flat}.{name}", owner.imports)


def call(function: Expression, /, *arguments: object, **keywords: object) -> Expression:
    items = [*map(literal, arguments), *(_labelled(k, "=", v) for k, v in keywords.items())]
    return _brackets(function.flat + "(", items, ")", function.imports)


def subscript(owner: Expression, key: object) -> Expression:
    return _brackets(owner.flat + "[", [literal(key)], "]", owner.imports, comma="")


def binary(left: Expression, operator: str, right: Expression) -> Expression:
    """Floats do not associate, so `a + (b + c)` keeps its parentheses."""
    binding = Binding.SUM if operator in "+-" else Binding.PRODUCT
    first = _enclosed(left, left.binding < binding)
    second = _enclosed(right, right.binding <= binding)
    return Expression(f"{first} {operator} {second}", left.imports | right.imports, binding)


def negative(operand: Expression) -> Expression:
    text = _enclosed(operand, operand.binding < Binding.ATOM)
    return Expression(f"-{text}", operand.imports, Binding.UNARY)


def literal(value: object) -> Expression:
    """Constants, containers and dataclasses, with any expressions among them left as they are."""
    match value:
        case Expression():
            return value
        case None | bool():
            return Expression(repr(value))
        case int():
            return Expression(f"{value:_}" if abs(value) >= 10_000 else str(value))
        case float() if math.isfinite(value):
            return Expression(repr(value).replace("e+", "e"))
        case float():
            return Expression(f'float("{value}")')
        case str():
            return (
                _Prose(_quoted(value), text=value) if " " in value else Expression(_quoted(value))
            )
        case tuple():
            return _brackets("(", list(map(literal, value)), ")")
        case list():
            return _brackets("[", list(map(literal, value)), "]")
        case Mapping():
            return _brackets("{", [_labelled(_quoted(k), ": ", v) for k, v in value.items()], "}")
    return _construction(value)


def import_lines(imports: Iterable[Import]) -> list[str]:
    """One section of imports, in isort's order."""
    ordered = sorted(set(imports), key=_import_order)
    lines = [f"import {source.module}" for source in ordered if source.name is None]
    for module, sources in groupby((s for s in ordered if s.name), key=lambda s: s.module):
        names, head = [source.local for source in sources], f"from {module} import "
        line = head + ", ".join(names)
        broken = [head + "(", *(f"{INDENT}{name}," for name in names), ")"]
        lines += [line] if len(line) <= _IMPORT_LENGTH else broken
    return lines


def _import_order(source: Import) -> tuple[str, bool, bool, str]:
    name = source.local
    return source.module, not name.isupper(), not name[0].isupper(), name.lower()


def _construction(value: object) -> Expression:
    """A dataclass's first field goes unnamed if it is a name, and defaults are left out."""
    if not is_dataclass(value) or isinstance(value, type):
        raise TypeError(f"no literal for {value!r}")
    given = {}
    for field in fields(value):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(value, field.name) != default:
            given[field.name] = getattr(value, field.name)
    first = fields(value)[0].name
    leading = [given.pop(first)] if isinstance(given.get(first), str) else []
    namespace = "spec." if type(value).__module__ == "nestc_runtime.spec" else ""
    return call(runtime(namespace + type(value).__name__), *leading, **given)


def _brackets(
    opening: str,
    items: Sequence[Expression],
    closing: str,
    imports: frozenset[Import] = frozenset(),
    comma: str = ",",
) -> Expression:
    inside = ", ".join(item.flat for item in items)
    flat = opening + inside + ("," if opening == "(" and len(items) == 1 else "") + closing
    imports = imports.union(*(item.imports for item in items))
    return _Brackets(flat, imports, opening=opening, items=items, closing=closing, comma=comma)


def _labelled(label: str, separator: str, value: object) -> Expression:
    item = literal(value)
    flat = label + separator + item.flat
    return _Labelled(flat, item.imports, label=label, separator=separator, value=item)


def _enclosed(expression: Expression, needed: bool) -> str:
    return f"({expression.flat})" if needed else expression.flat


def _quoted(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    return quote + text.encode("unicode_escape").decode().replace(quote, "\\" + quote) + quote
