"""What the code generator must know of an operation, and the pieces that records share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, cast

from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, imported, literal
from nestc_dsl.program import Ids, Index, Node

BATCH, SEED = Expression("batch"), Expression("seed")
TORCH, NN = imported("torch"), imported("torch", "nn")
FUNCTIONAL = imported("torch.nn", "functional")


class Scope(Protocol):
    """What an operation may ask of the method that it is written in."""

    def arguments(self, node: Node) -> Sequence[Expression]:
        """The node's operands that are vectors or numbers, without its keywords."""

    def aligned(self, argument: Node, tokens: Ids | None) -> Expression:
        """Any argument's value, ids too: for each of these tokens or, with none, each sample."""

    def supplied(self, node: Node) -> Expression:
        """The lookup or target that the runtime supplies for this node."""

    def layer(self, node: Node) -> Expression: ...

    def lists(self, tokens: Ids | None) -> Expression:
        """The runtime's `Lists` for these tokens."""

    def may_overwrite(self, node: Node) -> bool: ...

    def operator(self, node: Node, symbol: str, operands: Sequence[Expression]) -> Expression:
        """Arithmetic that fits on one line."""


@dataclass(frozen=True)
class NodeSize:
    """The size of an operation's forward pass. Products and floats are for one vector."""

    products: int = 0  # multiply-adds in matrix products
    floats: int = 0
    parameters: int = 0
    launches: int = 1
    attention: int = 0  # more products, for each token of the vector's list
    against: Ids | None = None  # or rather, for each token of this list


class Elementwise(NamedTuple):
    """A formula of the operands {0} and {1}, for a fused kernel.

    Its gradients may also read the result {y} and the result's gradient {d}.
    """

    value: str
    gradients: tuple[str, ...]


Writer = Callable[[Node, Scope], Expression]
Constructor = Callable[[Node, str], Expression]
Fusion = Elementwise | Literal["pool", "linear", "pairs", "attention", "picks"] | None


@dataclass(frozen=True)
class Lowering:
    write: Writer  # its expression in torch
    size: Callable[[Node], NodeSize]
    fusion: Fusion  # how generated kernels compute it; None leaves it to torch
    layer: Constructor | None = None  # builds its `nn.Module`, given the module's name
    seeded: bool = False  # that constructor draws from torch's generator
    fresh: bool = False  # its result is a new tensor, which its own gradient does not read


def one_pass(node: Node) -> NodeSize:
    """The size of an operation that only writes its result."""
    return NodeSize(floats=width(node))


def unfused(write: Writer) -> Lowering:
    """An operation with no layer and no matrix product, which torch computes."""
    return Lowering(write, one_pass, fusion=None)


def calling(function: Expression) -> Writer:
    return lambda node, scope: call(function, *scope.arguments(node))


def value_of(node: Node, value: Expression, scope: Scope) -> Expression:
    """A value as users see it: tokens are `(values, lengths)`."""
    tokens = node.type.tokens
    return literal((value, attribute(scope.lists(tokens), "lengths"))) if tokens else value


def lists_of(node: Node, scope: Scope) -> list[Expression]:
    """The node's `Lists`, if it has a value for each token."""
    return [scope.lists(node.type.tokens)] if node.type.tokens else []


def keywords_of(node: Node, scope: Scope) -> dict[str, object]:
    """Its `mask`, `sample_weight` and the like: floats `[items, 1]` or ids `[items]`."""
    return {name: scope.aligned(x, node.type.tokens) for name, x in node.keywords.items()}


def is_absent(ids: Node, scope: Scope) -> Expression | None:
    """Which samples have no such id, where it is the last of a list."""
    found = ids.type
    is_last = isinstance(found, Index) and found.ids.last
    return attribute(scope.lists(cast(Index, found).ids), "empty") if is_last else None


def given(node: Node, *names: str) -> dict[str, object]:
    """Those of these options that have a value."""
    return {name: node.options[name] for name in names if node.options.get(name) is not None}
