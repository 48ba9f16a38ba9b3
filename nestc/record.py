"""Describes a program for its checkpoints, so that loading can tell when it has changed.

Two programs that differ only in comments, layout, or the names of constants and of values without
parameters get the same digests. So do two versions of nestc, since defaults are left out.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Call, Index, Input, Node, Number, Program
from nestc_runtime.checkpoints.lineage import ProgramRecord, Statement

_LONGEST_TEXT = 200
_ABOUT_FILES = ("column", "separator")  # where an input is found, and not what it means
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def record_text(program: Program) -> str:
    """The package's program.json."""
    return json.dumps(asdict(record_of(program)), indent=1) + "\n"


def record_of(program: Program) -> ProgramRecord:
    graph = _Graph(program)
    statements = [
        *(Statement("input", name, text, _digest(text)) for name, text in graph.inputs.items()),
        *(graph.statement("value", name, node) for name, node in program.values.items()),
        *(graph.statement("loss", str(n), loss.node) for n, loss in enumerate(program.losses, 1)),
        *(graph.statement("output", output.name, output.node) for output in program.outputs),
    ]
    metrics = {f"metric {each.name}": graph.texts[each.node] for each in program.metrics}
    settings = dict(_settings(program)) | metrics
    return ProgramRecord(program.span.source.text, dict(program.overrides), statements, settings)


class _Graph:
    """A text for each node, which stops at the names of statements, and a digest that does not."""

    def __init__(self, program: Program) -> None:
        self.inputs = {each.name: _declaration(each) for each in program.inputs}
        self.texts: dict[Node, str] = {}
        self._digests: dict[Node, str] = {}
        self._names = {node: name for name, node in reversed(list(program.values.items()))}
        for node in program.nodes:
            text = _spelled(node, [self._operand(each) for each in node.args])
            self.texts[node] = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
            owns_parameters = OPERATIONS[node.op].has_parameters and not node.like
            self._digests[node] = _digest(
                _spelled(node, [self._digests[each] for each in node.args]),
                self.inputs.get(_input_of(node)),
                node.statement if owns_parameters else None,
            )

    def statement(self, kind: str, name: str, node: Node) -> Statement:
        is_own = kind == "value" or node not in self._names
        text = self.texts[node] if is_own else self._names[node]
        return Statement(kind, name, text, self._digests[node])

    def _operand(self, node: Node) -> str:
        if node in self._names:
            return self._names[node]
        return f"({self.texts[node]})" if node.op in _OPERATORS else self.texts[node]


def _spelled(node: Node, operands: list[str]) -> str:
    """Much as a program would write it."""
    match node.op, node.type:
        case "number", Number(value):
            return _value(value)
        case "ids", _ if "derivation" in node.options:
            options = dict(node.options)
            return _call(str(options.pop("derivation")), operands, options)
        case "ids", Index(ids):
            calls = ["last"] * ids.last + ["drop_last"] * ids.drop_last
            calls += ["drop_first"] * ids.drop_first
            return "".join(f"{call}(" for call in calls) + ids.input + ")" * len(calls)
        case "input", _:
            return str(node.options["name"])
        case "lookup", _:
            return f"{node.options['table']}[{operands[0]}]"
        case "broadcast", _:
            return operands[0]
    if node.op in _OPERATORS:
        return f" {_OPERATORS[node.op]} ".join(operands)
    defaults = {option.name: option.default for option in OPERATIONS[node.op].options}
    options = {key: x for key, x in node.options.items() if x != defaults.get(key)}
    count = len(node.operands)
    named = [f"{key} = {x}" for key, x in zip(node.keywords, operands[count:], strict=True)]
    like = [f"like = {node.like.statement}"] if node.like else []
    return _call(node.op, [*operands[:count], *named, *like], options)


def _input_of(node: Node) -> str:
    if isinstance(node.type, Index):
        return node.type.ids.input
    return str(node.options["name"]) if node.op == "input" else ""


def _declaration(declared: Input) -> str:
    options = _options(declared, "name", "kind", "size", *_ABOUT_FILES)
    size = {"max": declared.size} if declared.kind not in ("id", "float") else {}
    return _call(declared.kind, [], size | options).removesuffix("()")


def _settings(program: Program) -> Iterator[tuple[str, str]]:
    blocks = {"": _options(program.train) | _options(program.schedule)}
    blocks |= {f"{table.name}.": _options(table, "name") for table in program.tables}
    for table in program.tables:
        if table.optimizer == program.train.sparse:
            del blocks[f"{table.name}."]["optimizer"]
    for each in program.inputs:
        located = {key: x for key, x in _options(each).items() if key in _ABOUT_FILES}
        blocks[f"input {each.name}."] = located
    for prefix, options in blocks.items():
        yield from ((prefix + key, _value(value)) for key, value in options.items())


def _options(declaration: Any, *but: str) -> dict[str, object]:
    """The fields of a dataclass that the program has set."""
    own = [each for each in fields(declaration) if each.compare and each.name not in but]
    values = ((each, getattr(declaration, each.name)) for each in own)
    return {each.name: x for each, x in values if x is not None and x != each.default}


def _call(name: str, operands: list[str], options: Mapping[str, object]) -> str:
    keywords = [f"{key} = {_value(value)}" for key, value in sorted(options.items())]
    return f"{name}({', '.join(operands + keywords)})"


def _value(value: object) -> str:
    if isinstance(value, Call):
        return _call(value.name, [], value.options)
    return json.dumps(value, ensure_ascii=False)


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
