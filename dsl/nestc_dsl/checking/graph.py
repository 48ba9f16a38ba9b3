"""Checks the expressions of the graph, losses, metrics and outputs, and resolves their names."""

from collections.abc import Mapping, Sequence

from nestc_dsl.arithmetic import calculate
from nestc_dsl.checking.calls import bind, find_operation
from nestc_dsl.checking.constants import Constants
from nestc_dsl.checking.nodes import Nodes, Operand
from nestc_dsl.checking.ranges import nothing_to_repeat
from nestc_dsl.checking.sequences import drawn_rows, for_block, ranking, with_target_rows
from nestc_dsl.checking.sharing import check_alike, find_owner, take_like
from nestc_dsl.errors import ProgramError, nearest, quote
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.operations.record import Role, describe
from nestc_dsl.operations.values import COMPARISONS
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Expression, Name, Statement
from nestc_dsl.program import Input, Node, Table, Vector
from nestc_dsl.source import Span

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", **COMPARISONS}
_OUTPUTS = {name for name, operation in OPERATIONS.items() if operation.role == "output"}


class Graph:
    def __init__(
        self,
        constants: Constants,
        inputs: Mapping[str, Input],
        tables: Mapping[str, Table],
        statements: Sequence[Statement],
    ) -> None:
        self.nodes = Nodes(inputs)
        self.values: dict[str, Node] = {}
        self._constants = constants
        self._inputs = inputs
        self._tables = tables
        self._declared = {statement.name.text: statement.name for statement in statements}
        self._layer: Name | None = None  # the current statement's operation with parameters
        self._layers: dict[str, Node] = {}  # by statement: what `like` finds there
        for statement in statements:
            self._define(statement)
        self.nodes.statement = None

    def score(self, written: Expression, role: Role) -> Node:
        """A loss or a metric."""
        if not isinstance(written, syntax.Call):
            example = "bce(logit, label, weight = 0.5)" if role == "loss" else "auc(logit, label)"
            cause = f"a {role} must be one call, such as `{example}`"
            raise ProgramError(cause, written.span)
        return self._call(written, role)

    def output(self, written: Expression) -> Node:
        if isinstance(written, syntax.Call) and written.function.text in _OUTPUTS:
            return self._call(written, "output")
        node = self._operand(written).node
        if not isinstance(node.type, Vector):
            cause = f"an output must be a vector, but this is {describe(node.type)}"
            raise ProgramError(cause, written.span)
        return node

    def _define(self, statement: Statement) -> None:
        name = statement.name.text
        self.nodes.statement, self._layer = name, None
        if isinstance(statement.value, syntax.Items):
            self._constants.fold(statement.value)
        elif isinstance(value := self._value(statement.value), Node):
            self.values[name] = value
            return
        self._constants.define(name, statement.value)

    def _value(self, written: Expression) -> Node | float:
        match written:
            case Name() if not self._constants.resolves(written.text):
                return self._named(written)
            case syntax.Lookup(table, ids, span):
                return self.nodes.lookup(self._table(table), self._operand(ids), span)
            case syntax.Call():
                return self._call(written, "function")
            case syntax.Chain():
                return self._chain(written)
            case syntax.Negative(operand, span):
                value = self._value(operand)
                if not isinstance(value, Node):
                    return -value
                return self.nodes.apply(
                    OPERATIONS["neg"], "-", [Operand(value, operand.span)], {}, span
                )
        return self._constants.number(written)

    def _operand(self, written: Expression) -> Operand:
        return self._as_operand(self._value(written), written.span)

    def _as_operand(self, value: Node | float, span: Span) -> Operand:
        return Operand(value if isinstance(value, Node) else self.nodes.number(value, span), span)

    def _named(self, name: Name) -> Node:
        text = name.text
        if name.bounds:
            raise nothing_to_repeat(name)
        if text in self.values:
            return self.values[text]
        if text in self._inputs:
            return self.nodes.input(self._inputs[text], name.span)
        if text in self._declared:
            help = f"its statement is on line {self._declared[text].span.line}"
            raise ProgramError(f"`{text}` is used before it is defined", name.span, help)
        if text in self._tables:
            help = f"look its rows up, as in `{text}[ids]`"
            raise ProgramError(f"`{text}` is a table, not a value", name.span, help)
        known = [*self.values, *self._inputs, *self._constants]
        raise ProgramError(f"unknown name `{text}`", name.span, nearest(text, known))

    def _table(self, name: Expression) -> Table:
        if not isinstance(name, Name):
            raise ProgramError(f"{quote(name.span)} is not the name of a table", name.span)
        if name.bounds:
            raise nothing_to_repeat(name)
        if name.text in self._tables:
            return self._tables[name.text]
        is_value = name.text in self._constants.variables
        cause = f"`{name.text}` is not a table" if is_value else f"unknown table `{name.text}`"
        raise ProgramError(cause, name.span, nearest(name.text, self._tables))

    def _chain(self, chain: syntax.Chain) -> Node | float:
        first, *others = chain.operands
        total, span = self._value(first), first.span
        for sign, other in zip(chain.operators, others, strict=True):
            value, whole = self._value(other), span.to(other.span)
            if not isinstance(total, Node) and not isinstance(value, Node):
                total = calculate(sign, total, value, whole)
            elif sign.text not in _OPERATORS:
                raise ProgramError(f"{quote(sign)} works only on constants", sign)
            elif sign.text == "/" and value == 0:
                raise ProgramError("division by zero", whole)
            else:
                operands = [self._as_operand(total, span), self._as_operand(value, other.span)]
                operation = OPERATIONS[_OPERATORS[sign.text]]
                total = self.nodes.apply(operation, sign.text, operands, {}, whole)
            span = whole
        return total

    def _call(self, call: syntax.Call, role: Role) -> Node:
        if call.function.text in self._tables and call.function.text not in OPERATIONS:
            help = f"a lookup has square brackets, as in `{call.function.text}[ids]`"
            raise ProgramError(f"`{call.function.text}` is a table", call.function.span, help)
        operation = find_operation(call.function, role)
        call, like = take_like(operation, call, self._constants)
        owner = find_owner(like, operation, self._layers) if like else None
        written, named, options, optional = bind(
            operation, call, self._constants, owner.options if owner else {}
        )
        table = self._table(written.pop(1)) if operation.scores_table else None
        operands = [self._operand(operand) for operand in written]
        if table and role == "output":
            options = {**options, "table": table.name, "dim": table.dim, "rows": table.rows}
        elif table:
            operands = with_target_rows(self.nodes, table, operands)
            options = {**options, "table": table.name}
            if "negatives" in options:
                operands.append(drawn_rows(self.nodes, table, options, call.span))
        if operation.has_parameters and (not owner or "candidates" in optional):  # a cache's name
            self._claim_parameters(call.function)
        ranked: list[Operand] = []
        if operation.has_positions:
            by_name = dict(zip(["x", *optional], operands, strict=True))
            operands, ranked, options = for_block(
                operation.name, by_name, options, self.nodes.ids.inputs
            )
        if owner and options.get("keywords") == ():
            options = {**options, "keywords": owner.options["keywords"]}
        keywords = {name: self._operand(value) for name, value in named.items()}
        node = self.nodes.apply(
            operation, operation.spelling, operands, options, call.span, keywords, owner
        )
        if like and owner:
            check_alike(node, owner, like)
        if operation.has_parameters and (statement := self.nodes.statement):
            self._layers[statement] = self._layers.get(statement, owner) if owner else node
        return ranking(self.nodes, node, ranked) if ranked else node

    def _claim_parameters(self, function: Name) -> None:
        """Parameters are named after their statement, so each set needs one to itself."""
        statement = self.nodes.statement
        if statement is None:
            cause = f"`{function.text}` has parameters, so it needs a statement in the graph"
            help = f"write `NAME = {function.text}(...)` in `graph {{ ... }}`, and use NAME here"
            raise ProgramError(cause, function.span, help)
        if self._layer:
            raise ProgramError(
                f"`{statement}` holds two operations with parameters, "
                f"`{self._layer.text}` and `{function.text}`",
                function.span,
                "parameters are named after their statement, so give each its own",
            )
        if statement in self._tables:
            cause = f"the parameters of `{statement}` would be named like the table `{statement}`"
            raise ProgramError(cause, self._declared[statement].span, "rename one of the two")
        self._layer = function
