"""What sequence blocks, sampled softmax and ranking metrics take from the declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from nestc_dsl.checking.nodes import Nodes, Operand
from nestc_dsl.errors import ProgramError
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.operations.record import MIXES
from nestc_dsl.program import Index, Input, Node, Options, Table
from nestc_dsl.source import Span

DEFAULT_POOL = 1 << 14


def for_block(
    shown: str, operands: Mapping[str, Operand], options: Options, inputs: Mapping[str, Input]
) -> tuple[list[Operand], list[Operand], Options]:
    """From a block's operands by name: the history's, the candidates', and all of its options."""
    _check_times(shown, operands, inputs)
    if tokens := operands["x"].node.type.tokens:  # it has a learnt position for each of these
        options = {**options, "longest": inputs[tokens.input].size}
    history = [operands[name] for name in ("x", "times") if name in operands]
    ranked = [operands[name] for name in ("candidates", "now") if name in operands]
    return history, ranked, {**options, "candidates": True} if ranked else options


def ranking(nodes: Nodes, block: Node, ranked: Sequence[Operand]) -> Node:
    """The node that ranks the candidates against a block's history."""
    candidates, *now = ranked
    operands = [candidates, Operand(block, block.span), *now]
    return nodes.apply(OPERATIONS["rank"], block.op, operands, {}, block.span)


def _check_times(shown: str, operands: Mapping[str, Operand], inputs: Mapping[str, Input]) -> None:
    for name, declaration in (("times", "ids(max = n)"), ("now", "id")):
        found = operands[name].node.type if name in operands else None
        if isinstance(found, Index) and inputs[found.ids.input].hash is not None:
            cause = f"`{found.ids.input}` is hashed, which loses the gaps between timestamps"
            help = f"declare it as `{declaration}`, with no `hash`"
            raise ProgramError(cause, operands[name].span, help)
    needs_now = "times" in operands and "candidates" in operands
    if needs_now and "now" not in operands:
        cause = f"`{shown}` has `times`, so its candidates need a time too"
        help = "declare `input now : id`, and add `now = now`"
        raise ProgramError(cause, operands["candidates"].span, help)
    if "now" in operands and not needs_now:
        cause = "`now` is the candidates' time, so it needs both `candidates` and `times`"
        raise ProgramError(cause, operands["now"].span)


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
