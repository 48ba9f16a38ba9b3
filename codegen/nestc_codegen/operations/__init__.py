"""One record for each operation, loss and metric: how it is written, sized and fused."""

from nestc_codegen.operations import layers, objectives, values
from nestc_codegen.operations.record import Elementwise, Fusion
from nestc_dsl.program import Node

LOWERINGS = values.LOWERINGS | layers.LOWERINGS | objectives.LOWERINGS
ELEMENTWISE = {op: x.fusion for op, x in LOWERINGS.items() if isinstance(x.fusion, Elementwise)}


def fusion_of(node: Node) -> Fusion:
    return LOWERINGS[node.op].fusion
