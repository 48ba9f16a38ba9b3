"""Puts a program together from its statements, which may come in any order."""

import keyword
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from nestc_dsl.checking.arguments import check_unique
from nestc_dsl.checking.constants import Constants, Overrides
from nestc_dsl.checking.declarations import read_input, read_schedule, read_table, read_train
from nestc_dsl.checking.graph import Graph
from nestc_dsl.checking.ranges import Ranges
from nestc_dsl.errors import ProgramError, nearest
from nestc_dsl.parsing.syntax import Expression, Name, Statement
from nestc_dsl.program import Loss, Metric, Output, Program
from nestc_dsl.settings import BLOCKS
from nestc_dsl.source import Source, Span

# The packages that a generated one runs on: sharing a name would hide one of the two.
_IN_USE = frozenset(
    {"nestc", "nestc_codegen", "nestc_dsl", "nestc_runtime"}
    | {"llvmlite", "numba", "numpy", "pyarrow", "safetensors", "torch", "triton"}
)


def check(source: Source, statements: Sequence[Statement], overrides: Overrides) -> Program:
    name = _pipeline_name(source, statements)
    constants = Constants()
    found = _expand(statements, constants, overrides)
    _check_names(found)
    constants.variables = {s.name.text for s in found["input"] + found["graph"]}
    blocks = {block: _settings(found[block]) | overrides.take_block(block) for block in BLOCKS}
    overrides.check_all_taken(list(constants))
    for statement in found["const"]:
        constants.fold(statement.name)

    train = read_train(blocks["train"], constants)
    schedule = read_schedule(blocks["schedule"], constants)
    inputs = {s.name.text: read_input(s, constants) for s in found["input"]}
    tables = {s.name.text: read_table(s, constants, train.sparse, schedule) for s in found["table"]}
    graph = Graph(constants, inputs, tables, found["graph"])
    losses = tuple(_loss(statement, graph) for statement in found["loss"])
    metrics = tuple(
        Metric(s.name.text, graph.score(s.value, "metric"), s.name.span) for s in found["metric"]
    )
    outputs = tuple(
        Output(s.name.text, graph.output(s.value), s.name.span) for s in found["output"]
    )
    if not losses:
        help = "add one, such as `loss bce(logit, label)`"
        raise ProgramError(f"`{name.text}` has no loss", name.span, help)
    if not all(node.is_exact for node in graph.nodes.all):  # micro-batches must be those of DDP
        schedule = replace(schedule, cluster="none", balance="none")
    return Program(
        name=name.text,
        inputs=tuple(inputs.values()),
        tables=tuple(tables.values()),
        nodes=tuple(graph.nodes.all),
        values=graph.values,
        losses=losses,
        metrics=metrics,
        outputs=outputs,
        train=train,
        schedule=schedule,
        span=name.span,
        overrides=overrides.texts,
    )


def _pipeline_name(source: Source, statements: Sequence[Statement]) -> Name:
    names = [statement.name for statement in statements if statement.keyword == "pipeline"]
    if not names:
        cause = "the program has no name" if statements else "the program is empty"
        raise ProgramError(cause, Span(source, 0, 0), "start it with `pipeline NAME`")
    if len(names) > 1:
        help = f"the first is on line {names[0].span.line}"
        raise ProgramError("a file holds only one pipeline", names[1].span, help)
    _check_importable(names[0])
    return names[0]


def _expand(
    statements: Sequence[Statement], constants: Constants, overrides: Overrides
) -> dict[str, list[Statement]]:
    """The statements by keyword, without ranges. Defines the constants, which ranges may use."""
    ranges = Ranges(constants)
    found: dict[str, list[Statement]] = defaultdict(list)

    def turn(statement: Statement) -> int:
        return 2 if statement.keyword != "const" else 1 if statement.name.bounds else 0

    for written in sorted(statements, key=turn):
        for statement in ranges.expand(written) if turn(written) else [written]:
            found[statement.keyword].append(statement)
            if statement.keyword == "const":
                key = statement.name.text
                constants.define(key, overrides.take(key) or statement.value)
    return found


def _check_names(found: dict[str, list[Statement]]) -> None:
    for keywords in (("const", "input", "graph"), ("table",), ("loss",), ("metric",), ("output",)):
        check_unique(s.name for keyword in keywords for s in found[keyword] if s.name.text)


def _settings(entries: Sequence[Statement]) -> dict[str, Expression]:
    for entry in entries:
        key, block = entry.name.text, entry.keyword
        if key not in BLOCKS[block]:
            homes = [f"it belongs in `{other}`" for other in BLOCKS if key in BLOCKS[other]]
            help = homes[0] if homes else nearest(key, BLOCKS[block])
            raise ProgramError(f"`{block}` has no setting `{key}`", entry.name.span, help)
    check_unique((entry.name for entry in entries), "set")
    return {entry.name.text: entry.value for entry in entries}


def _loss(statement: Statement, graph: Graph) -> Loss:
    node = graph.score(statement.value, "loss")
    return Loss(node, cast(float, node.options["weight"]), node.span, statement.name.text or None)


def _check_importable(name: Name) -> None:
    if keyword.iskeyword(name.text) or (name.text.startswith("__") and name.text.endswith("__")):
        reason = "Python reserves that name"
    elif name.text in sys.stdlib_module_names:
        reason = "Python's standard library has a module of that name"
    elif name.text in _IN_USE:
        reason = "the generated code needs the package of that name"
    else:
        return
    raise ProgramError(
        f"a package named `{name.text}` could not be imported: {reason}",
        name.span,
        f"choose another name, such as `{name.text.strip('_') or 'my'}_model`",
    )
