"""Who reads each value of the training pass, and whether fusing it could pay."""

from collections import defaultdict
from collections.abc import Collection, Hashable

from nestc_codegen.passes import Slice
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Node, Program
from nestc_runtime.spec import Lookup

# Floats a step. A kernel takes a good part of a second to compile, and below this it would save
# less than a tenth of a millisecond.
_WORTH_FUSING = 2**18


class Flow:
    """Lookups that are written alike count as one value, since the runtime supplies them once."""

    def __init__(self, program: Program, part: Slice) -> None:
        self.part = part
        self._program = program
        self._readers: dict[Hashable, list[Node | None]] = defaultdict(list)
        self._learning: set[Node] = set()
        for root in part.roots:
            self._readers[self.identity(root)].append(None)
        for node in part.nodes:
            arguments = self.arguments(node)
            for argument in arguments:
                self._readers[self.identity(argument)].append(node)
            operation = OPERATIONS[node.op]
            has_weights = node in part.supplied or operation.has_parameters
            if operation.passes_gradient and (has_weights or self._learning & set(arguments)):
                self._learning.add(node)

    def lookup(self, node: Node) -> Lookup | None:
        supply = self.part.supplied.get(node)
        return supply if isinstance(supply, Lookup) else None

    def identity(self, node: Node) -> Hashable:
        return self.lookup(node) or node

    def arguments(self, node: Node) -> list[Node]:
        """Those that the dense graph computes."""
        return [] if self.lookup(node) else [a for a in node.args if a.op != "ids"]

    def read_only_by(self, node: Node, readers: Collection[Node]) -> bool:
        return all(reader in readers for reader in self._readers[self.identity(node)])

    def read_once(self, node: Node) -> bool:
        return len(self._readers[self.identity(node)]) == 1

    def learns(self, node: Node) -> bool:
        """Whether anything that it is computed from has a gradient."""
        return node in self._learning

    def pays(self, node: Node, floats: int) -> bool:
        """Whether to fuse work on that many floats for each sample or token of the node."""
        if self._program.train.compile:
            return False  # it works on torch's own operations
        if self._program.schedule.fuse is not None:
            return self._program.schedule.fuse
        tokens = node.type.tokens
        sizes = (i.size for i in self._program.inputs if tokens and i.name == tokens.input)
        return self._program.train.batch * next(sizes, 1) * floats >= _WORTH_FUSING
