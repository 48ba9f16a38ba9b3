"""Finds each `dot_interaction` that a kernel can compute, and the blocks that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nestc_codegen.fusion.flow import Flow
from nestc_codegen.kernels.formulas import Pairs
from nestc_codegen.kernels.tiles import MAX_COLUMNS, MOST_PAIRED_FLOATS, pairs_tile
from nestc_codegen.operations import fusion_of
from nestc_codegen.passes import width
from nestc_dsl.program import Node

_MOST_BLOCKS = 3


class Block(NamedTuple):
    """Consecutive operands. Lookups that nothing else reads arrive stacked, with no copy."""

    nodes: list[Node]
    looked_up: bool


@dataclass(frozen=True)
class Interaction:
    pairs: Pairs
    blocks: Sequence[Block]

    @property
    def inputs(self) -> list[Node]:
        return [node for block in self.blocks if not block.looked_up for node in block.nodes]

    @property
    def stacked(self) -> list[Node]:
        return [node for block in self.blocks if block.looked_up for node in block.nodes]


def interaction_at(node: Node, flow: Flow) -> Interaction | None:
    if fusion_of(node) != "pairs":
        return None
    count, dim = len(node.args), width(node.args[0])
    tile = pairs_tile(count, dim)
    fits = dim <= MAX_COLUMNS and tile.rows * tile.columns <= MOST_PAIRED_FLOATS
    if not (fits and flow.learns(node) and flow.pays(node, count * dim)):
        return None
    blocks = _blocks(node.args, flow)
    if len(blocks) > _MOST_BLOCKS:
        blocks = [Block(list(node.args), looked_up=False)]
    return Interaction(Pairs(dim, tuple(len(block.nodes) for block in blocks)), blocks)


def _blocks(operands: Sequence[Node], flow: Flow) -> list[Block]:
    blocks: list[Block] = []
    for node in operands:
        as_supplied = flow.part.is_as_supplied(node) and not node.type.tokens
        looked_up = as_supplied and flow.read_once(node)
        if not blocks or blocks[-1].looked_up != looked_up:
            blocks.append(Block([], looked_up))
        blocks[-1].nodes.append(node)
    return blocks
