"""The size of each operation of the dense graph, and from those, what a sample costs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from nestc_codegen.passes import lower_ids, width
from nestc_dsl.program import Node, Vector
from nestc_runtime.spec import Cost, Ids


@dataclass(frozen=True)
class NodeSize:
    """Of the forward pass. Products and floats are for one vector."""

    products: int = 0  # multiply-adds in matrix products
    floats: int = 0
    parameters: int = 0
    launches: int = 1
    attention: int = 0  # more products, for each token of the vector's list


def size_of(node: Node) -> NodeSize:
    return _SIZES.get(node.op, _elementwise)(node)


def sample_costs(nodes: Iterable[Node]) -> tuple[Cost, ...]:
    """Multiply-adds and floats written, by list. Nothing if all samples cost the same."""
    each: Counter[Ids | None] = Counter()
    squared: Counter[Ids | None] = Counter()
    for node in nodes:
        if isinstance(node.type, Vector):
            size, tokens = size_of(node), lower_ids(node.type.tokens) if node.type.tokens else None
            each[tokens] += size.products + size.floats
            squared[tokens] += size.attention
    return tuple(Cost(tokens, each[tokens], squared[tokens]) for tokens in each if any(each))


def _elementwise(node: Node) -> NodeSize:
    return NodeSize(floats=width(node))


def _layers(widths: Sequence[int]) -> NodeSize:
    products = sum(a * b for a, b in pairwise(widths))
    outputs = sum(widths[1:])
    return NodeSize(products, outputs, products + outputs, launches=2 * len(widths) - 3)


def _linear(node: Node) -> NodeSize:
    return _layers([width(node.args[0]), width(node)])


def _mlp(node: Node) -> NodeSize:
    return _layers([width(node.args[0]), *cast(Sequence[int], node.options["widths"])])


def _cross(node: Node) -> NodeSize:
    return _layers([width(node)] * (_whole(node, "layers") + 1))


def _interaction(node: Node) -> NodeSize:
    stacked = len(node.args) * width(node.args[0])
    return NodeSize(len(node.args) * stacked, stacked + width(node), launches=3)


def _block(node: Node) -> NodeSize:
    """Attention is causal, so a token meets half of its list, in two products."""
    size, layers = width(node), _whole(node, "layers")
    hidden, channels = _whole(node, "hidden") or size, 1 + len(node.args)
    weights, outputs = {
        "transformer": (4 * size + 2 * hidden, 8 * size + hidden),
        "hstu": (5 * size, 13 * size),
        "fuxi": ((2 * channels + 3) * size + 3 * hidden, (5 * channels + 9) * size + 3 * hidden),
    }[node.op]
    products = layers * size * weights
    attention = layers * size * (1 + (channels if node.op == "fuxi" else 1)) // 2
    parameters = products + size * _whole(node, "longest")
    return NodeSize(products, layers * outputs, parameters, 12 * layers, attention)


def _sampled_softmax(node: Node) -> NodeSize:
    scores, size = 1 + _whole(node, "negatives"), width(node.args[0])
    return NodeSize(scores * size, scores + 2 * size, launches=10)


def _whole(node: Node, option: str) -> int:
    return cast(int, node.options.get(option) or 0)


_SIZES: dict[str, Callable[[Node], NodeSize]] = {
    "linear": _linear,
    "mlp": _mlp,
    "cross": _cross,
    "dot_interaction": _interaction,
    "sampled_softmax": _sampled_softmax,
    **dict.fromkeys(("transformer", "hstu", "fuxi"), _block),
}
