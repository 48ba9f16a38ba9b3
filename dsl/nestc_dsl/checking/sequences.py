"""What sequence blocks, sampled softmax and ranking metrics take from the declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from nestc_dsl.checking.nodes import Nodes, Operand
from nestc_dsl.errors import ProgramError
from nestc_dsl.operations import MIXES
from nestc_dsl.program import Index, Input, Options, Table
from nestc_dsl.source import Span

DEFAULT_POOL = 1 << 14


def with_longest(
    operands: Sequence[Operand], options: Options, inputs: Mapping[str, Input]
) -> Options:
    """A block has a learnt position for each token that its list may hold."""
    for times in operands[1:]:
        found = times.node.type
        if isinstance(found, Index) and inputs[found.ids.input].hash is not None:
            cause = f"`{found.ids.input}` is hashed, which loses the gaps between timestamps"
            raise ProgramError(cause, times.span, "declare it as `ids(max = n)`, with no `hash`")
    tokens = operands[0].node.type.tokens
    return {**options, "longest": inputs[tokens.input].size} if tokens else options


def with_target_rows(nodes: Nodes, table: Table, operands: Sequence[Operand]) -> list[Operand]:
    """Puts the targets' rows after their ids."""
    query, target, *others = operands
    rows = replace(target, node=nodes.lookup(table, target, target.span))
    return [query, target, rows, *others]


def drawn_rows(nodes: Nodes, table: Table, options: Options, span: Span) -> Operand:
    """The step's negatives, or the pool from which each sample or token picks its own."""
    if table.rows is None:
        cause = f"negatives cannot be drawn from `{table.name}`, which has `rows = dynamic`"
        raise ProgramError(cause, span, "give it a number of rows, and its inputs `hash = ROWS`")
    if options["share"] and not options["group"]:
        raise ProgramError("`sampled_softmax` needs `group` in order to `share`", span, MIXES)
    negatives, pool = cast(int, options["negatives"]), cast(int | None, options["pool"])
    if options["per"] != "step":
        pool = pool or max(DEFAULT_POOL, negatives)
        return Operand(nodes.negatives(table, pool if pool < table.rows else None, span), span)
    if pool is not None:
        raise ProgramError("`pool` is for `per = sample` and `per = token`", span)
    if options["share"] == "logits":
        help = "add `per = sample` or `per = token`, or use `share = targets`"
        raise ProgramError("`share = logits` needs negatives that differ by sample", span, help)
    return Operand(nodes.negatives(table, negatives, span), span)
