"""The body of one method of a generated `Dense`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nestc_codegen.names import LONGEST, Namespace
from nestc_codegen.operations import LOWERINGS
from nestc_codegen.operations.record import BATCH
from nestc_codegen.passes import Slice
from nestc_codegen.syntax import (
    INDENT,
    LINE_LENGTH,
    Binding,
    Expression,
    Import,
    attribute,
    binary,
    call,
    literal,
    negative,
    runtime,
    subscript,
)
from nestc_dsl.program import Ids, Node
from nestc_runtime.spec import Lookup, Target

BODY = INDENT * 2
_LONGEST_INLINE = 72  # a longer operand gets a line and a name of its own
PAST, PASTS = Expression("past"), Expression("pasts")


@dataclass(frozen=True)
class Names:
    """The identifiers that all methods share."""

    namespace: Namespace
    values: Mapping[Node, str]  # of statements and float inputs
    lists: Mapping[str, str]  # by `ids` input
    layers: Mapping[Node, str]  # attributes


class Method:
    """Writes each node once. One with no name and a single use goes inside that use."""

    def __init__(self, part: Slice, names: Names) -> None:
        self.imports: set[Import] = set()
        self._part = part
        self._roots = set(part.roots)
        self._names = names
        self._namespace = names.namespace.copy()
        self._uses = Counter([*part.roots, *(a for n in part.nodes for a in self._reads(n))])
        self._preamble: list[str] = []
        self._body: list[str] = []
        self._values: dict[Node, Expression] = {}
        self._lists: dict[tuple[str, int], Expression] = {}
        self._supplied = self._unpack_supplies()
        for node in part.nodes:
            self._values[node] = self._write(node)

    def value(self, node: Node) -> Expression:
        return self._values[node]

    def returning(self, result: object) -> list[str]:
        expression = literal(result)
        self.imports |= expression.imports
        gap = [""] if self._preamble and self._body else []
        return [*self._preamble, *gap, *self._body, *expression.lines(BODY, "return ")]

    def arguments(self, node: Node) -> Sequence[Expression]:
        return [self._values[argument] for argument in node.operands if argument.op != "ids"]

    def aligned(self, argument: Node, tokens: Ids | None) -> Expression:
        if argument.op != "ids":
            return self._values[argument]
        ids = self.supplied(argument)
        is_spread = tokens and not argument.type.tokens
        return call(attribute(self.lists(tokens), "spread"), ids) if is_spread else ids

    def supplied(self, node: Node) -> Expression:
        return self._supplied[self._part.supplied[node]]

    def layer(self, node: Node) -> Expression:
        return Expression(f"self.{self._names.layers[node.like or node]}")

    def lists(self, tokens: Ids | None) -> Expression:
        assert tokens is not None
        key = tokens.input, tokens.dropped
        if key not in self._lists:
            self._lists[key] = self._declare_lists(*key)
        return self._lists[key]

    def may_overwrite(self, node: Node) -> bool:
        return LOWERINGS[node.op].fresh and self._uses[node] == 1

    def operator(self, node: Node, symbol: str, operands: Sequence[Expression]) -> Expression:
        """Names its longest operands, rather than break a line at an operator."""
        target = len(self._names.values[node]) if node in self._names.values else LONGEST
        room = LINE_LENGTH - len(BODY) - target - len(" = ")
        parts = list(operands)
        if len(parts) == 1 and parts[0].binding == Binding.UNARY:  # `--x` reads as a decrement
            parts[0] = self._temporary(node, parts[0])
        for place in sorted(range(len(parts)), key=lambda place: -len(parts[place].flat)):
            if len(_apply(symbol, parts).flat) > room and not parts[place].flat.isidentifier():
                parts[place] = self._temporary(node, parts[place])
        return _apply(symbol, parts)

    def _reads(self, node: Node) -> Sequence[Node]:
        return node.args

    def _expression(self, node: Node) -> Expression:
        return LOWERINGS[node.op].write(node, self)

    def _write(self, node: Node) -> Expression:
        value = self._expression(node)
        if value.flat.isidentifier():
            return value
        if node in self._names.values:
            lines = self._preamble if node.op == "input" else self._body
            return self._assign(lines, self._names.values[node], value)
        uses = self._uses[node]
        is_result = uses == 1 and node in self._roots
        is_short = len(value.flat) <= _LONGEST_INLINE
        if node.op == "number" or is_result or (uses == 1 and is_short):
            return value
        return self._temporary(node, value)

    def _temporary(self, node: Node, value: Expression) -> Expression:
        name = self._namespace.claim(f"{node.statement}_part" if node.statement else "part")
        return self._assign(self._body, name, value)

    def _assign(self, lines: list[str], name: str, value: Expression) -> Expression:
        self.imports |= value.imports
        lines += value.lines(BODY, f"{name} = ")
        return Expression(name)

    def _unpack_supplies(self) -> dict[Lookup | Target, Expression]:
        """A lookup takes the name of the statement that it is, or else of its table and ids."""
        own = {
            supply: self._names.values[node]
            for node, supply in reversed(list(self._part.supplied.items()))
            if node in self._names.values and self._part.is_as_supplied(node)
        }
        found: dict[Lookup | Target, Expression] = {}
        needs = self._part.needs
        for supplies in (needs.lookups, needs.targets):
            for supply in supplies:
                name = own.get(supply) or self._namespace.claim(_describe(supply))
                found[supply] = Expression(name)
        self._unpack_lookups(found)
        self._preamble += unpacking([found[x] for x in needs.targets], attribute(BATCH, "targets"))
        return found

    def _unpack_lookups(self, names: dict[Lookup | Target, Expression]) -> None:
        lookups = [names[lookup] for lookup in self._part.needs.lookups]
        self._preamble += unpacking(lookups, attribute(BATCH, "lookups"))

    def _declare_lists(self, input: str, dropped: int) -> Expression:
        """Its count of tokens is the length of a tensor at hand, if there is one."""
        keywords: dict[str, object] = {"dropped": dropped} if dropped else {}
        for supply, tensor in self._supplied.items():
            ids, pooled = supply.ids, isinstance(supply, Lookup) and supply.pooled
            same = (ids.input, ids.drop_first + ids.drop_last) == (input, dropped)
            if same and not pooled and not ids.last:
                keywords.setdefault("tokens", call(Expression("len"), tensor))
        name = self._names.lists[input]
        name = self._namespace.claim(f"{name}_less_{dropped}") if dropped else name
        lengths = subscript(attribute(BATCH, "lengths"), input)
        lists = call(runtime("Lists"), lengths, **keywords)
        return self._assign(self._preamble, name, lists)


def _apply(symbol: str, operands: Sequence[Expression]) -> Expression:
    return negative(operands[0]) if len(operands) == 1 else binary(operands[0], symbol, operands[1])


def _describe(supply: Lookup | Target) -> str:
    ids = replace(supply.ids, input=supply.ids.input.partition("(")[0])  # derived ids' operation
    part = "_last" if ids.last else "_next" if ids.drop_first > ids.drop_last else ""
    if isinstance(supply, Target) and supply.floats:
        return f"{ids.input}_values"
    if isinstance(supply, Target):
        return f"{ids.input}_classes" if supply.classes else f"{ids.input}{part}_ids"
    return f"{supply.table}_{ids.input}{'_sum' if supply.pooled and not ids.last else part}"


def unpacking(targets: Sequence[Expression], source: Expression) -> list[str]:
    if not targets:
        return []
    tail = f" = {source.flat}"
    bare = BODY + ", ".join(target.flat for target in targets) + tail
    if len(targets) > 1 and len(bare) <= LINE_LENGTH:
        return [bare]
    return list(literal(tuple(targets)).lines(BODY, tail=tail))


class ExtendMethod(Method):
    """Computes a block's input for one sample's new events, and adds them to its past."""

    @property
    def lines(self) -> list[str]:
        (block,) = self._part.roots
        times = map(self.supplied, block.args[1:])
        method = attribute(self.layer(block), "extend")
        extending = call(method, self.value(block.args[0]), BATCH, PAST, *times)
        self.imports |= extending.imports
        *computing, returning = self.returning({})
        return [*computing, *extending.lines(BODY), returning]

    def _expression(self, node: Node) -> Expression:
        return PAST if node in self._roots else super()._expression(node)


class RankMethod(Method):
    """Computes the outputs, with those blocks' prefixes taken from each sample's past."""

    def __init__(self, part: Slice, names: Names, blocks: Collection[Node]) -> None:
        self._blocks = blocks
        super().__init__(part, names)

    def _reads(self, node: Node) -> Sequence[Node]:
        return () if node in self._blocks else node.args

    def _expression(self, node: Node) -> Expression:
        if node not in self._blocks:
            return super()._expression(node)
        return call(attribute(self.layer(node), "cached"), subscript(PASTS, node.statement))
