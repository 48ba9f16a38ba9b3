"""The size of the dense model: its arithmetic, its parameters and what it keeps for backward."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import cast

from nestc.simulator.workload import Workload
from nestc_codegen.passes import slices, width
from nestc_dsl.program import Node, Program, Vector


@dataclass(frozen=True)
class DenseSize:
    """Of the forward pass. Products and floats are for one sample; a node's, for one vector."""

    products: float = 0  # multiply-adds in matrix products
    floats: float = 0
    parameters: float = 0
    launches: float = 1


def dense_size(program: Program, workload: Workload) -> DenseSize:
    training = slices(program)[0]
    computed = (node for node in training.nodes if node not in training.supplied)
    sizes = [
        _for_a_sample(node, workload.length(node.type.tokens))
        for node in computed
        if _is_computed(node)
    ]
    return DenseSize(*map(sum, zip(*map(astuple, sizes), strict=True)))


def _is_computed(node: Node) -> bool:
    return isinstance(node.type, Vector) and node.op != "input"


def _for_a_sample(node: Node, tokens: float) -> DenseSize:
    size = _SIZES.get(node.op, _elementwise)(node, tokens)
    return DenseSize(tokens * size.products, tokens * size.floats, size.parameters, size.launches)


def _elementwise(node: Node, tokens: float) -> DenseSize:
    return DenseSize(floats=width(node))


def _layers(widths: Sequence[int]) -> DenseSize:
    products = sum(a * b for a, b in pairwise(widths))
    outputs = sum(widths[1:])
    return DenseSize(products, outputs, products + outputs, launches=2 * len(widths) - 3)


def _linear(node: Node, tokens: float) -> DenseSize:
    return _layers([width(node.args[0]), width(node)])


def _mlp(node: Node, tokens: float) -> DenseSize:
    return _layers([width(node.args[0]), *cast(Sequence[int], node.options["widths"])])


def _cross(node: Node, tokens: float) -> DenseSize:
    return _layers([width(node)] * (_whole(node, "layers") + 1))


def _interaction(node: Node, tokens: float) -> DenseSize:
    stacked = len(node.args) * width(node.args[0])
    return DenseSize(len(node.args) * stacked, stacked + width(node), launches=3)


def _block(node: Node, tokens: float) -> DenseSize:
    """Attention is causal, so a token meets half of its list, in two products."""
    size, layers = width(node), _whole(node, "layers")
    hidden, channels = _whole(node, "hidden") or size, 1 + len(node.args)
    weights, outputs = {
        "transformer": (4 * size + 2 * hidden, 8 * size + hidden),
        "hstu": (5 * size, 13 * size),
        "fuxi": ((2 * channels + 3) * size + 3 * hidden, (5 * channels + 9) * size + 3 * hidden),
    }[node.op]
    attention = size * tokens / 2 * (1 + (channels if node.op == "fuxi" else 1))
    parameters = layers * size * weights + size * _whole(node, "longest")
    products = layers * (size * weights + attention)
    return DenseSize(products, layers * outputs, parameters, launches=12 * layers)


def _sampled_softmax(node: Node, tokens: float) -> DenseSize:
    scores, size = 1 + _whole(node, "negatives"), width(node.args[0])
    return DenseSize(scores * size, scores + 2 * size, launches=10)


def _whole(node: Node, option: str) -> int:
    return cast(int, node.options.get(option) or 0)


_SIZES: dict[str, Callable[[Node, float], DenseSize]] = {
    "linear": _linear,
    "mlp": _mlp,
    "cross": _cross,
    "dot_interaction": _interaction,
    "sampled_softmax": _sampled_softmax,
    **dict.fromkeys(("transformer", "hstu", "fuxi"), _block),
}
