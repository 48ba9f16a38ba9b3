"""What each of training, evaluation and prediction computes, and what it is given."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from nestc_dsl import program as ir
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Node, Program
from nestc_runtime.spec import Call, Derived, Draw, Ids, Label, Lookup, Pass, Target


@dataclass(frozen=True)
class Slice:
    """The part of the graph that some roots need, cut where the runtime supplies the values."""

    roots: tuple[Node, ...]
    nodes: tuple[Node, ...]  # each after its arguments, though those of `supplied` are left out
    supplied: Mapping[Node, Lookup | Target]
    needs: Pass

    def is_as_supplied(self, node: Node) -> bool:
        """Whether the node's value is a lookup just as it arrives. A mean must still divide it."""
        return isinstance(self.supplied.get(node), Lookup) and OPERATIONS[node.op].pooling != "mean"


def slices(program: Program) -> tuple[Slice, Slice, Slice]:
    """Training's, evaluation's and prediction's."""
    return (
        slice_of(program, (loss.node for loss in program.losses)),
        slice_of(program, (metric.node for metric in program.metrics)),
        slice_of(program, (output.node for output in program.outputs)),
    )


def mask_slice(program: Program) -> Slice:
    """The losses' masks alone, which need no weight and so can be counted ahead."""
    masks = (loss.node.keywords.get("mask") for loss in program.losses)
    return slice_of(program, filter(None, masks))


def lower_ids(ids: ir.Ids) -> Ids:
    return Ids(ids.input, ids.drop_first, ids.drop_last, ids.last)


def width(node: Node) -> int:
    return cast(ir.Vector, node.type).width


def slice_of(program: Program, found: Iterable[Node], given: Collection[Node] = ()) -> Slice:
    """The `given` nodes' values are at hand, so what only they read is left out."""
    roots = tuple(found)
    reached = program.needed_by(roots, given)
    computed = set(roots)
    for node in reversed(reached):
        if node in computed and not _lookup(node) and node not in given:
            computed.update(argument for argument in node.args if argument.op != "ids")
    nodes = tuple(node for node in reached if node in computed)
    lookups = {node: lookup for node in nodes if (lookup := _lookup(node))}
    reading = [node for node in nodes if node not in given]
    targets = {key: target for node in reading for key, target in _targets(node)}
    inputs = {input_of(node) for node in reached}
    inputs |= {node.type.tokens.input for node in reading if node.type.tokens}  # a spread mask's
    derived = [node for node in reached if node.op == "ids" and node.args]
    pairs = ((lower_ids(a), lower_ids(b)) for node in reading + derived for a, b in node.aligned)
    pooled = {
        lookup.ids.input for lookup in lookups.values() if lookup.pooled and not lookup.ids.last
    }
    measured = {name for node in nodes for name in _measured(node)}
    needs = Pass(
        inputs=tuple(declared.name for declared in program.inputs if declared.name in inputs),
        lookups=tuple(dict.fromkeys(lookups.values())),
        targets=tuple(dict.fromkeys(targets.values())),
        aligned=tuple(dict.fromkeys(pairs)),
        labels=tuple(dict.fromkeys(label for node in reading for label in _labels(node))),
        draws=tuple(_draw(program, node) for node in nodes if node.op == "negatives"),
        derived=tuple(map(_derived, derived)),
        summed=tuple(x.name for x in program.inputs if x.name in pooled - measured),
    )
    return Slice(roots, nodes, {**lookups, **targets}, needs)


def _ids(node: Node) -> Ids:
    if node.op in ("negatives", "input"):
        return Ids(str(node.options["name"]))
    return lower_ids(cast(ir.Index, node.type).ids)


def input_of(node: Node) -> str | None:
    """The input that the node is, or is a part of."""
    return _ids(node).input if node.op in ("input", "ids") else None


def _derived(node: Node) -> Derived:
    options = dict(node.options)
    making, tokens = Call(str(options.pop("derivation")), options), node.type.tokens
    sources = tuple(map(_ids, node.args))
    repeated = tuple(_ids(source) for source in node.args if tokens and not source.type.tokens)
    lowered = lower_ids(tokens) if tokens else None
    floats = any(source.op == "input" and source.type.tokens for source in node.args)
    return Derived(_ids(node).input, making, sources, lowered, repeated, floats)


def _lookup(node: Node) -> Lookup | None:
    """A sum or mean straight over a lookup is pooled, so that its tokens are never gathered."""
    if node.op == "negatives":
        return Lookup(str(node.options["table"]), _ids(node))
    pooled = OPERATIONS[node.op].pooling is not None
    rows = node.args[0] if pooled else node
    if rows.op != "lookup":
        return None
    ids = _ids(rows.args[0])
    return Lookup(str(rows.options["table"]), ids, pooled or ids.last)


def _measured(node: Node) -> Iterator[str]:
    """The lists whose lengths the dense pass may need, to compute that node."""
    is_summed = _lookup(node) and OPERATIONS[node.op].pooling == "sum"
    for value in () if is_summed else (node, *node.args):
        if value.type.tokens:
            yield value.type.tokens.input


def _targets(node: Node) -> Iterator[tuple[Node, Target]]:
    """The ids that a node reads as numbers, each with the node that it is supplied for."""
    operation = OPERATIONS[node.op]
    if node.op == "input" and node.type.tokens:
        yield node, Target(_ids(node), floats=True)
    elif operation.target == "class":
        yield node, Target(_ids(node.args[1]), classes=width(node.args[0]))
    elif node.op != "lookup" and not operation.reads_lengths:
        for argument in node.args:
            if argument.op in ("ids", "negatives"):
                yield argument if argument.op == "ids" else node, Target(_ids(argument))


def _labels(node: Node) -> Iterator[Label]:
    """The inputs that a node takes, as they are, for probabilities.

    A mask that is computed may be there to hide the other values, so then nothing is checked.
    """
    if OPERATIONS[node.op].target != "probability":
        return
    mask = node.keywords.get("mask")
    masks = list(_copied_inputs(mask)) if mask else [None]
    yield from (Label(name, by) for name in _copied_inputs(node.args[1]) for by in masks)


def _copied_inputs(node: Node) -> Iterator[str]:
    if node.op == "input":
        yield str(node.options["name"])
    elif OPERATIONS[node.op].copies:
        yield from (name for argument in node.args for name in _copied_inputs(argument))


def _draw(program: Program, node: Node) -> Draw:
    rows = next(table.rows for table in program.tables if table.name == node.options["table"])
    return Draw(_ids(node).input, cast(int, rows), cast(int | None, node.options["count"]))
