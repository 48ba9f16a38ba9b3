"""Makes the dense graph's nodes, giving each its type, and spelling out what was implicit."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from nestc_dsl import limits
from nestc_dsl.checking.ids import IdSources
from nestc_dsl.errors import ProgramError
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.operations.record import Keyword, Operation, ShapeError, describe
from nestc_dsl.program import (
    Ids,
    Index,
    Input,
    Node,
    Number,
    Options,
    Table,
    Type,
    Vector,
    needed_by,
)
from nestc_dsl.source import Span


@dataclass(frozen=True)
class Operand:
    """A node, and where it is used, which is the place to blame."""

    node: Node
    span: Span


class Nodes:
    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self.all: list[Node] = []
        self.statement: str | None = None  # the graph statement being checked
        self.ids = IdSources(inputs)
        self._implicit: dict[Hashable, Node] = {}

    def input(self, declared: Input, span: Span) -> Node:
        ids = Ids(declared.name)
        if "float" in declared.kind:
            vector = Vector(1, ids) if declared.is_list else Vector(declared.size)
            return self._shared("input", (), {"name": declared.name}, vector, span)
        return self._shared(
            "ids", (), {}, Index(ids, ids if declared.kind == "ids" else None), span
        )

    def number(self, value: float, span: Span) -> Node:
        exact = float(value) if float(value) == value else value
        return self._shared("number", (), {}, Number(exact), span)

    def lookup(self, table: Table, ids: Operand, span: Span) -> Node:
        found = ids.node.type
        if not isinstance(found, Index):
            cause = f"a table is looked up by ids, but this is {describe(found)}"
            raise ProgramError(cause, ids.span, "declare the input as `id` or `ids(max = n)`")
        if table.rows is not None:
            self.ids.check_fit(found, table.rows, f"`{table.name}` has {table.rows} rows", ids.span)
        result = Vector(table.dim, found.tokens)
        return self._shared("lookup", (ids.node,), {"table": table.name}, result, span)

    def negatives(self, table: Table, count: int | None, span: Span) -> Node:
        """Each is a draw of its own, under a name that no input can have."""
        number = sum(node.op == "negatives" for node in self.all)
        name = f"#negatives_{number + 1}" if number else "#negatives"
        options = {"name": name, "table": table.name, "count": count}
        return self._shared("negatives", (), options, Vector(table.dim), span)

    def apply(
        self,
        operation: Operation,
        shown: str,
        operands: Sequence[Operand],
        options: Options,
        span: Span,
        keywords: Mapping[str, Operand] | None = None,
        like: Node | None = None,
    ) -> Node:
        """The node for an operation, which the program wrote as `shown`."""
        args = self._as_needed(operation, [operand.node for operand in operands], span)
        aligned: tuple[tuple[Ids, Ids], ...] = ()
        if operation.broadcasts and (lists := [a.type.tokens for a in args if a.type.tokens]):
            aligned = _alignments(operands)
            args = [self._over_tokens(arg, lists[0], span) for arg in args]
        try:
            result = operation.shape([arg.type for arg in args], options)
        except ShapeError as error:
            blamed = span if error.operand is None else operands[error.operand].span
            raise ProgramError(f"`{shown}` {error}", blamed, error.help) from None
        if isinstance(result, Index):
            return self._shared("ids", (), {}, result, span)
        if operation.id_count:
            count = operation.id_count(options)
            return self._derived(operation.name, operands, options, count, result.tokens, span)
        self._check_width(result, span)
        if operation.target == "class":
            classes = cast(Vector, args[0].type).width
            room = f"there are {classes} classes"
            self.ids.check_fit(cast(Index, args[1].type), classes, room, operands[1].span)
        if operation.compares and shown in ("==", "!="):
            self.ids.check_same_hash(args, span)
        named = {}
        for keyword in operation.keywords:
            if given := (keywords or {}).get(keyword.name):
                named[keyword.name] = self._keyword(keyword, given, result.tokens)
                aligned += _alignments([*operands, given]) if given.node.type.tokens else ()
        every, pairs = (*args, *named.values()), tuple(dict.fromkeys(aligned))
        node = Node(
            operation.name, every, options, result, self.statement, pairs, span, named, like
        )
        self.all.append(node)
        return node

    def _derived(
        self,
        op: str,
        operands: Sequence[Operand],
        options: Options,
        count: int,
        tokens: Ids | None,
        span: Span,
    ) -> Node:
        """Ids that the runtime makes as it reads a batch."""
        for operand in operands:
            if operand.node.op not in ("input", "ids"):
                cause = f"`{op}` needs an input as it is: rows are fetched before the graph runs"
                raise ProgramError(cause, operand.span, "apply any scaling to the bounds instead")
        args = tuple(operand.node for operand in operands)
        if (key := (op, args, tuple(options.items()))) not in self._implicit:
            index = Index(self.ids.derive(op, args, count, span), tokens)
            making, aligned = {"derivation": op, **options}, _alignments(operands)
            self._implicit[key] = Node("ids", args, making, index, self.statement, aligned, span)
            self.all.append(self._implicit[key])
        return self._implicit[key]

    def _as_needed(self, operation: Operation, args: list[Node], span: Span) -> list[Node]:
        """Makes a number a vector where one is needed, and a list that is only counted its ids."""
        if operation.fills_target and isinstance(target := args[-1].type, Number):
            if operation.target == "probability" and not 0 <= target.value <= 1:
                cause = f"`{operation.spelling}` needs a label from 0 to 1, not {target.value:g}"
                raise ProgramError(cause, span)
            fill = {"value": float(target.value)}
            args[-1] = self._shared("full_like", (args[0],), fill, args[0].type, span)
        if operation.has_condition:
            args[0] = self._as_vector(args[0])
        if operation.reads_lengths and (tokens := args[0].type.tokens):
            args[0] = self._shared("ids", (), {}, Index(tokens, tokens), span)
        return args

    def _as_vector(self, node: Node) -> Node:
        if not isinstance(node.type, Number):
            return node
        return self._shared("constant", (), {"value": float(node.type.value)}, Vector(1), node.span)

    def _keyword(self, keyword: Keyword, given: Operand, tokens: Ids | None) -> Node:
        """Its value for each sample or, if the result is a list's, for each of those `tokens`."""
        found, name = given.node.type, keyword.name
        node = self._as_vector(given.node)
        if keyword.holds == "id" and not isinstance(found, Index):
            raise ProgramError(f"`{name}` needs ids, but this is {describe(found)}", given.span)
        if keyword.holds == "float" and node.type != Vector(1, found.tokens):
            cause = f"`{name}` needs a vector of width 1, but this is {describe(found)}"
            help = "compare it, as in `ID != 0`" if isinstance(found, Index) else None
            raise ProgramError(cause, given.span, help)
        if found.tokens and not tokens:
            cause = f"`{name}` needs one value a sample here, but this is {describe(found)}"
            raise ProgramError(cause, given.span)
        if keyword.inputs_only and (source := self._not_from_inputs(node)):
            cause = f"`{name}` may depend only on inputs, but this depends on {source}"
            help = "`sample_weight` may depend on anything, but leaves every term in the count"
            raise ProgramError(cause, given.span, help)
        return self._over_tokens(node, tokens, given.span) if tokens else node

    def _not_from_inputs(self, node: Node) -> str | None:
        """Names a weight or a random draw that the node depends on, if there is one."""
        for each in reversed(needed_by([node], self.all)):
            operation = OPERATIONS[each.op]
            if "table" in each.options:
                return f"the table `{each.options['table']}`"
            if operation.has_parameters:
                return f"the weights of `{(each.like or each).statement}`"
            if operation.is_random:
                return f"`{each.op}`, which is random"
        return None

    def _shared(
        self, op: str, args: tuple[Node, ...], options: Options, result: Type, span: Span
    ) -> Node:
        """An implicit node, made once however often it is used: rows are fetched only once."""
        key = (op, args, tuple(options.items()), result)
        if key not in self._implicit:
            self._implicit[key] = Node(op, args, options, result, self.statement, (), span)
            self.all.append(self._implicit[key])
        return self._implicit[key]

    def _over_tokens(self, node: Node, tokens: Ids, span: Span) -> Node:
        if not isinstance(node.type, Vector) or node.type.tokens or node.op == "negatives":
            return node
        return self._shared("broadcast", (node,), {}, Vector(node.type.width, tokens), span)

    def _check_width(self, result: Type, span: Span) -> None:
        if isinstance(result, Vector) and result.width > limits.WIDTH:
            cause = f"this has width {result.width:,}, but the limit is {limits.WIDTH:,}"
            raise ProgramError(cause, span)


def _alignments(operands: Sequence[Operand]) -> tuple[tuple[Ids, Ids], ...]:
    """Pairs of lists that only the data can show to be equally long."""
    by_input: dict[str, Ids] = {}
    for operand in operands:
        if tokens := operand.node.type.tokens:
            earlier = by_input.setdefault(tokens.input, tokens)
            if earlier.dropped != tokens.dropped:
                raise ProgramError(
                    f"these lists differ in length: this one is `{tokens.input}` with "
                    f"{tokens.dropped} dropped, and an earlier one has {earlier.dropped} dropped",
                    operand.span,
                    "pair `drop_last` with `drop_first` to line up each token with the next",
                )
    lists = list(by_input.values())
    return tuple((lists[0], other) for other in lists[1:])
