"""Finds chains: matrix products with the elementwise work before, between and after them.

A chain grows backwards from its result, and takes in only values that nothing outside it reads.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import cast

from nestc_codegen.fusion.flow import Flow
from nestc_codegen.kernels.formulas import Formula, Operand, Term
from nestc_codegen.kernels.tiles import MAX_COLUMNS
from nestc_codegen.operations import ELEMENTWISE, fusion_of
from nestc_codegen.passes import width
from nestc_dsl.program import Ids, Node, Number
from nestc_runtime.fused.kernels import Role

_MOST_TERMS = 7  # more would not be sure to stay in registers, or on Ascend's chip
_PRODUCT, _BIAS = Operand("product", "product"), Operand("bias", "bias")
_BIASED = Term("biased", "add", ("product", "bias"))


@dataclass(frozen=True)
class Link:
    """A layer's product, then a kernel; either may be absent. The kernel adds the bias."""

    formula: Formula | None
    operands: tuple[Node, ...] = ()  # the formula's, after any product and bias
    layer: Node | None = None
    depth: int | None = None  # the layer's place in an `mlp`

    @property
    def roles(self) -> list[tuple[Node, Role]]:
        given = self.formula.operands[2 if self.layer else 0 :] if self.formula else ()
        return [(node, operand.role) for node, operand in zip(self.operands, given, strict=False)]


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    source: Node | None  # what the first layer reads, if no kernel comes before it
    tokens: Ids | None
    merged: bool = False  # an id that recurs in a list is computed once

    @property
    def inputs(self) -> list[Node]:
        operands = [node for link in self.links for node in link.operands]
        return [self.source, *operands] if self.source else operands

    @property
    def gathered(self) -> list[Node]:
        return [node for link in self.links for node, role in link.roles if role == "gathered"]


def chain_ending_at(result: Node, flow: Flow, merge: bool) -> Chain | None:
    pooled = fusion_of(result) == "pool" and not flow.lookup(result)
    if not (pooled or fusion_of(result) == "linear" or _is_elementwise(result)) or not flow.learns(
        result
    ):
        return None
    last = result.args[0] if pooled else result
    links, source = _links(result, flow)
    floats = sum(_floats(link) for link in links)
    if _is_one_operation(links) or not flow.pays(last, floats):
        return None
    chain = Chain(tuple(links), source, last.type.tokens)
    return _merged(chain) if merge and pooled and _depends_on_ids_alone(chain) else chain


def _links(result: Node, flow: Flow) -> tuple[list[Link], Node | None]:
    links: list[Link] = []
    end = result
    while True:
        link = Link(None, layer=end) if fusion_of(end) == "linear" else _Kernel(end, flow).link()
        if link.layer is None:
            return [link, *links], None
        links = [*_each_layer(link), *links]
        end = link.layer.args[0]
        joins = (
            fusion_of(end) == "linear"
            or _is_elementwise(end)
            or (end.type.tokens and _is_row(end, flow))
        )
        if not (joins and flow.read_once(end) and flow.learns(end)):
            return links, end


def _each_layer(last: Link) -> Iterator[Link]:
    assert last.layer is not None
    if "widths" not in last.layer.options:
        yield last
        return
    *hidden, _ = cast(Sequence[int], last.layer.options["widths"])
    for depth, size in enumerate(hidden):
        terms = _BIASED, Term("v1", "relu", (_BIASED.name,))
        yield Link(Formula(size, (_PRODUCT, _BIAS), terms), (), last.layer, depth)
    yield replace(last, depth=len(hidden))


class _Kernel:
    """The elementwise operations that lead to `end`, which may also be a pool or a bare lookup."""

    def __init__(self, end: Node, flow: Flow) -> None:
        self._end, self._flow, self._width = end, flow, width(end)
        self._members = [] if end.op == "lookup" else [end]
        for node in reversed(flow.part.nodes[: flow.part.nodes.index(end)]):
            if len(self._members) == _MOST_TERMS:
                break
            if _is_elementwise(node) and self._is_private(node):
                self._members.append(node)
        self._operands: dict[Hashable, tuple[Node, Operand]] = {}
        self._terms: list[Term] = []
        self._names: dict[Node, str] = {}

    def link(self) -> Link:
        read = [argument for member in self._members for argument in member.args]
        layer = next((x for x in read if fusion_of(x) == "linear" and self._is_private(x)), None)
        if layer:
            self._names[layer] = _BIASED.name
        for node in reversed(self._members):
            arguments = tuple(map(self._name, node.args))
            if fusion_of(node) != "pool":
                self._names[node] = f"v{len(self._terms) + 1}"
                self._terms.append(Term(self._names[node], node.op, arguments))
        if not self._members:
            self._name(self._end)
        nodes = tuple(node for node, _ in self._operands.values())
        operands, terms = [operand for _, operand in self._operands.values()], self._terms
        if layer:
            operands, terms = [_PRODUCT, _BIAS, *operands], [_BIASED, *terms]
        formula = Formula(
            self._width, tuple(operands), tuple(terms), fusion_of(self._end) == "pool"
        )
        return Link(formula, nodes, layer)

    def _is_private(self, node: Node) -> bool:
        return width(node) == self._width and self._flow.read_only_by(node, self._members)

    def _name(self, node: Node) -> str:
        if node in self._names:
            return self._names[node]
        if isinstance(node.type, Number):
            return repr(float(node.type.value))
        role = self._role(node)
        given = node.args[0] if role == "lists" else node
        fresh = Operand(ascii_lowercase[len(self._operands)], role, width(node) != self._width)
        # A lookup's sum and its mean are supplied as one, but are two values.
        value = self._flow.identity(given), given.op
        return self._operands.setdefault(value, (given, fresh))[1].name

    def _role(self, node: Node) -> Role:
        if node.op == "broadcast" and width(node) == self._width:
            return "lists"
        if _is_row(node, self._flow) and (node is self._end or self._is_private(node)):
            return "gathered"
        return "rows" if self._flow.learns(node) else "fixed"


def _is_elementwise(node: Node) -> bool:
    """The gradient of a narrow operand is a sum over the row, so that row must be in one piece."""
    if node.op not in ELEMENTWISE:
        return False
    return all(
        _is_ordinary(argument.type.value)
        if isinstance(argument.type, Number)
        else width(argument) == width(node) or width(node) <= MAX_COLUMNS
        for argument in node.args
    )


def _is_ordinary(number: float) -> bool:
    """Triton would make a float64 of a literal outside float32's normal range."""
    return number == 0 or 2**-126 <= abs(number) <= 2**127


def _is_row(node: Node, flow: Flow) -> bool:
    lookup = flow.lookup(node)
    return lookup is not None and not lookup.pooled


def _floats(link: Link) -> int:
    """About how many floats of each row the link keeps out of memory."""
    if link.formula:
        return link.formula.width * max(len(link.formula.terms), 1)
    return width(cast(Node, link.layer))


def _is_one_operation(links: Sequence[Link]) -> bool:
    """torch does that as well by itself, unless rows must first be gathered or spread for it."""
    formula = links[0].formula
    if len(links) > 1 or formula is None:
        return False
    copies = any(operand.role in ("gathered", "lists") for operand in formula.operands)
    return len(formula.terms) + formula.pooled + copies <= 1


def _depends_on_ids_alone(chain: Chain) -> bool:
    """Whether a sample's tokens with equal ids have equal values, and those cost a product."""
    roles = {role for link in chain.links for _, role in link.roles}
    costly = any(link.layer for link in chain.links)
    return costly and chain.source is None and roles - {"lists"} == {"gathered"}


def _merged(chain: Chain) -> Chain:
    """The pool weighs each distinct token by how often it occurs."""
    *others, last = chain.links
    formula = cast(Formula, last.formula)
    weighed = replace(
        formula,
        operands=(*formula.operands, Operand("repeats", "fixed", narrow=formula.width > 1)),
        terms=(*formula.terms, Term("weighed", "mul", (formula.result, "repeats"))),
    )
    return replace(chain, links=(*others, replace(last, formula=weighed)), merged=True)
