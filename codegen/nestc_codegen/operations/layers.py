"""The operations that are an `nn.Module` of the generated graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import cast

from nestc_codegen.operations.record import (
    BATCH,
    NN,
    SEED,
    Constructor,
    Fusion,
    Lowering,
    NodeSize,
    Scope,
    given,
    lists_of,
    one_pass,
    value_of,
)
from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, runtime
from nestc_dsl.program import Constant, Node


def _call_layer(node: Node, scope: Scope) -> Expression:
    return call(scope.layer(node), *scope.arguments(node))


def _call_placed(node: Node, scope: Scope) -> Expression:
    """For a layer that must know where each sample and token lies in the global batch."""
    return call(scope.layer(node), *scope.arguments(node), BATCH, *lists_of(node, scope))


def _built(kind: Expression, *options: str) -> Constructor:
    """A constructor that takes the input's width, then the options named, as keywords."""

    def constructor(node: Node, name: str) -> Expression:
        keywords = {option: _listed(node.options[option]) for option in options}
        return call(kind, width(node.args[0]), **keywords)

    return constructor


def _listed(constant: Constant) -> object:
    """What a program writes in square brackets is a list in Python too."""
    return list(map(_listed, constant)) if isinstance(constant, tuple) else constant


def _stack(
    constructor: Constructor, widths: Callable[[Node], Sequence[int]], fusion: Fusion
) -> Lowering:
    """Linear layers, one after the other, whose results have these widths."""

    def size(node: Node) -> NodeSize:
        outputs = widths(node)
        products = sum(a * b for a, b in pairwise([width(node.args[0]), *outputs]))
        return NodeSize(products, sum(outputs), products + sum(outputs), 2 * len(outputs) - 1)

    return Lowering(_call_layer, size, fusion, constructor, seeded=True, fresh=True)


def _linear(node: Node, name: str) -> Expression:
    return call(attribute(NN, "Linear"), width(node.args[0]), width(node))


def _dropout(node: Node, name: str) -> Expression:
    return call(runtime("Dropout"), node.options["p"], SEED, name)


def _load_module(node: Node, name: str) -> Expression:
    pairs = cast(Sequence[tuple[str, Constant]], node.options["keywords"])
    keywords = [{key: _listed(value) for key, value in pairs}] if pairs else []
    return call(runtime("load_module"), SEED, name, node.options["path"], *keywords)


def _call_module(node: Node, scope: Scope) -> Expression:
    pairs = zip(node.args, scope.arguments(node), strict=True)
    arguments = [value_of(argument, value, scope) for argument, value in pairs]
    keywords: dict[str, object] = {"out": width(node)}
    keywords |= {"per_token": True} if node.type.tokens else {}
    keywords |= {"batch": BATCH} if node.module_group else {}
    statement = (node.like or node).statement
    return call(runtime("call_module"), scope.layer(node), statement, arguments, **keywords)


def _block(
    kind: str, sizes: Callable[[int, int, int], tuple[int, int, int]], fusion: Fusion
) -> Lowering:
    """`sizes(width, hidden, channels)` is one layer's weights for each column, the floats that it
    writes for each token, and its products in attention.
    """

    def constructor(node: Node, name: str) -> Expression:
        options = given(node, "longest", "layers", "heads", "dropout", "hidden", "candidates")
        timed = {"timed": True} if len(node.args) > 1 else {}
        return call(runtime(f"blocks.{kind}"), width(node), SEED, name, **options, **timed)

    def write(node: Node, scope: Scope) -> Expression:
        lists, times = scope.lists(node.type.tokens), map(scope.supplied, node.args[1:])
        layer = scope.layer(node)
        method = attribute(layer, "prefix") if "candidates" in node.options else layer
        return call(method, *scope.arguments(node), BATCH, lists, *times)

    def size(node: Node) -> NodeSize:
        columns, layers = width(node), _whole(node, "layers")
        hidden, channels = _whole(node, "hidden") or columns, 1 + len(node.args)
        weights, outputs, attended = sizes(columns, hidden, channels)
        products = layers * columns * weights
        parameters = products + columns * _whole(node, "longest")
        attending = layers - ("candidates" in node.options)  # a prefix ends at the last keys
        attention = attending * columns * attended // 2  # it is causal: a token meets half its list
        return NodeSize(products, layers * outputs, parameters, 12 * layers, attention)

    return Lowering(write, size, fusion, constructor, seeded=True)


def _rank(node: Node, scope: Scope) -> Expression:
    candidates, prefix = scope.arguments(node)[:2]
    lists, now = scope.lists(node.type.tokens), map(scope.supplied, node.args[2:])
    return call(attribute(prefix, "rank"), candidates, BATCH, lists, *now)


def _rank_size(node: Node) -> NodeSize:
    """A candidate goes through all of the block's layers, and meets the whole history."""
    block = node.args[1]
    plain = {name: value for name, value in block.options.items() if name != "candidates"}
    size = LOWERINGS[block.op].size(replace(block, options=plain))
    return replace(size, parameters=0, attention=2 * size.attention, against=block.type.tokens)


def _fuxi_sizes(width: int, hidden: int, channels: int) -> tuple[int, int, int]:
    weights, outputs = (2 * channels + 3) * width, (5 * channels + 9) * width
    return weights + 3 * hidden, outputs + 3 * hidden, 1 + channels


def _whole(node: Node, option: str) -> int:
    return cast(int, node.options.get(option) or 0)


LOWERINGS: dict[str, Lowering] = {
    "dropout": Lowering(_call_placed, one_pass, None, _dropout),
    "layer_norm": Lowering(
        _call_layer, one_pass, None, _built(attribute(NN, "LayerNorm"), "eps"), fresh=True
    ),
    "batch_norm": Lowering(
        _call_placed, one_pass, None, _built(runtime("BatchNorm"), "group", "eps", "momentum")
    ),
    "linear": _stack(_linear, lambda node: [width(node)], "linear"),
    "mlp": _stack(
        _built(runtime("layers.MLP"), "widths"),
        lambda node: cast(Sequence[int], node.options["widths"]),
        "linear",
    ),
    "cross": _stack(
        _built(runtime("layers.Cross"), "layers"),
        lambda node: [width(node)] * _whole(node, "layers"),
        None,
    ),
    "transformer": _block(
        "Transformer", lambda w, h, _: (4 * w + 2 * h, 8 * w + h, 2), "attention"
    ),
    "hstu": _block("HSTU", lambda w, *_: (5 * w, 13 * w, 2), "attention"),
    "fuxi": _block("FuXi", _fuxi_sizes, "attention"),
    "rank": Lowering(_rank, _rank_size, None),
    "module": Lowering(_call_module, one_pass, None, _load_module),
}
