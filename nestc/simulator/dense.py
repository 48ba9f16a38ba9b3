"""The size of the dense model: its arithmetic, its parameters and what it keeps for backward."""

from dataclasses import astuple, dataclass

from nestc.workload import Workload
from nestc_codegen.operations import LOWERINGS
from nestc_codegen.passes import slices
from nestc_dsl.program import Node, Program, Vector


@dataclass(frozen=True)
class DenseSize:
    """Of the forward pass. Products and floats are for one sample."""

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
    size = LOWERINGS[node.op].size(node)
    products = tokens * (size.products + tokens * size.attention)
    return DenseSize(products, tokens * size.floats, size.parameters, size.launches)
