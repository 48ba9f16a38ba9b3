"""The methods of a generated `Dense` with which a server fills its cache, and ranks from it."""

from collections.abc import Collection, Sequence

from nestc_codegen.dense.method import BODY, Method, Names
from nestc_codegen.operations.record import BATCH
from nestc_codegen.passes import Slice
from nestc_codegen.syntax import Expression, attribute, call, subscript
from nestc_dsl.program import Node

PAST, PASTS = Expression("past"), Expression("pasts")


class ExtendMethod(Method):
    """Computes a block's input for one sample's new events, and adds them to its past."""

    @property
    def lines(self) -> list[str]:
        (block,) = self._part.roots
        times = map(self.supplied, block.args[1:])
        method = attribute(self.layer(block), "extend")
        extending = call(method, self.value(block.args[0]), BATCH, PAST, *times)
        self.imports |= extending.imports
        *computing, returning = self.returning({})
        return [*computing, *extending.lines(BODY), returning]

    def _expression(self, node: Node) -> Expression:
        return PAST if node in self._roots else super()._expression(node)


class RankMethod(Method):
    """Computes the outputs, with those blocks' prefixes taken from each sample's past."""

    def __init__(self, part: Slice, names: Names, blocks: Collection[Node]) -> None:
        self._blocks = blocks
        super().__init__(part, names)

    def _reads(self, node: Node) -> Sequence[Node]:
        return () if node in self._blocks else node.args

    def _expression(self, node: Node) -> Expression:
        if node not in self._blocks:
            return super()._expression(node)
        return call(attribute(self.layer(node), "cached"), subscript(PASTS, node.statement))
