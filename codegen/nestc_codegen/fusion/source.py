"""Writes `fused.py`: the training pass once more, with each region as one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nestc_codegen.dense.method import Method, Names, unpacking
from nestc_codegen.dense.module import names_for
from nestc_codegen.fusion.chains import Chain, Link
from nestc_codegen.fusion.interactions import Block, Interaction
from nestc_codegen.fusion.regions import Fused
from nestc_codegen.kernels.formulas import Formula
from nestc_codegen.syntax import (
    GENERATED,
    INDENT,
    Expression,
    Import,
    attribute,
    call,
    import_lines,
    imported,
    literal,
    runtime,
    subscript,
)
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Node, Program
from nestc_runtime.fused.kernels import Kernel
from nestc_runtime.spec import Lookup, Target

_FUSION, _LOOKUPS = Expression("fusion"), Expression("fusion.lookups")
_TEMPLATE_IMPORTS = frozenset(
    {Import("torch", "Tensor"), Import(GENERATED, "MicroBatch"), Import(GENERATED, "Fusion")}
)
_LONGEST_TAKE = 50  # characters, after the names that it is unpacked into
_TEMPLATE_NAMES = ("dense", "Dense", "fusion", "range", "losses")


@dataclass(frozen=True)
class FusedSource:
    """The lines that fill the template."""

    imports: frozenset[Import]
    kernels: list[str]
    losses: list[str]

    def imports_from(self, package: str) -> list[str]:
        return import_lines(i for i in self.imports if i.module.partition(".")[0] == package)


def fused_source(program: Program, fused: Fused) -> FusedSource:
    """A draft shows what it imports, which no local variable may then hide."""
    draft = _write(program, fused, hidden=())
    return _write(program, fused, hidden=(source.local for source in draft.imports))


def _write(program: Program, fused: Fused, hidden: Iterable[str]) -> FusedSource:
    constants = {
        _constant(name): literal(_kernel(name, formula))
        for formula, name in fused.kernels.items()
        if isinstance(formula, Formula)
    }
    names = names_for(program, [*_TEMPLATE_NAMES, *constants, *hidden])
    method = _FusedMethod(program, fused, names)
    body = method.returning([method.value(loss.node) for loss in program.losses])
    return FusedSource(
        _TEMPLATE_IMPORTS.union(method.imports, *(value.imports for value in constants.values())),
        [line for name, value in constants.items() for line in value.lines(head=f"{name} = ")],
        [line.removeprefix(INDENT) for line in body],
    )


def _kernel(name: str, formula: Formula) -> Kernel:
    roles = tuple(operand.role for operand in formula.operands)
    return Kernel(name, formula.width, roles, formula.pooled, formula.overwrites)


def _constant(kernel: str) -> str:
    return kernel.removeprefix("fused_").upper()


class _FusedMethod(Method):
    def __init__(self, program: Program, fused: Fused, names: Names) -> None:
        self._fused = fused
        self._shared = {node.like for node in program.nodes}
        super().__init__(fused.part, names)

    def layer(self, node: Node) -> Expression:
        return Expression(f"dense.{self._names.layers[node.like or node]}")

    def may_overwrite(self, node: Node) -> bool:
        return node not in self._fused.regions and super().may_overwrite(node)

    def _reads(self, node: Node) -> Sequence[Node]:
        region = self._fused.regions.get(node)
        return region.inputs if region else node.args

    def _expression(self, node: Node) -> Expression:
        match self._fused.regions.get(node):
            case Chain() as chain if OPERATIONS[node.op].pooling == "mean":
                sums = self._temporary(node, self._chain(chain))
                return self.operator(
                    node, "/", [sums, attribute(self.lists(chain.tokens), "divisors")]
                )
            case Chain() as chain:
                return self._chain(chain)
            case Interaction() as interaction:
                blocks = [self._block(block) for block in interaction.blocks]
                kernel = self._fused.kernels[interaction.pairs]
                return call(attribute(_FUSION, "pairs"), kernel, blocks)
        return super()._expression(node)

    def _chain(self, chain: Chain) -> Expression:
        keywords: dict[str, object] = {}
        if chain.source:
            keywords["source"] = self.value(chain.source)
        if chain.tokens:
            keywords["lists"] = self.lists(chain.tokens)
        if chain.merged:
            keywords["merge"] = True
        return call(attribute(_FUSION, "chain"), list(map(self._link, chain.links)), **keywords)

    def _link(self, link: Link) -> Expression:
        fields: dict[str, object] = {}
        if link.layer:
            layer = self.layer(link.layer)
            fields["layer"] = layer if link.depth is None else subscript(layer, link.depth)
            if link.layer.like or link.layer in self._shared:
                fields["shared"] = True
        if link.formula:
            fields["kernel"] = Expression(_constant(self._fused.kernels[link.formula]))
        if link.operands:
            fields["operands"] = list(map(self.value, link.operands))
        return call(runtime("Link"), **fields)

    def _block(self, block: Block) -> Expression:
        if block.looked_up:
            supplies = (self._part.supplied[node] for node in block.nodes)
            return call(attribute(_LOOKUPS, "stack"), self._places(supplies))
        if len(block.nodes) == 1:
            return call(attribute(self.value(block.nodes[0]), "unsqueeze"), 0)
        return call(attribute(imported("torch"), "stack"), list(map(self.value, block.nodes)))

    def _unpack_lookups(self, names: dict[Lookup | Target, Expression]) -> None:
        """Stacked lookups are fetched where they are used, and have no names."""
        regions, supplied = self._fused.regions.values(), self._part.supplied
        stacked = {supplied[n] for r in regions if isinstance(r, Interaction) for n in r.stacked}
        gathered = {supplied[n] for r in regions if isinstance(r, Chain) for n in r.gathered}
        taken = []
        for place, lookup in enumerate(self._part.needs.lookups):
            if lookup in gathered:
                fetch = call(attribute(_LOOKUPS, "in_place"), place)
                self._assign(self._preamble, names[lookup].flat, fetch)
            elif lookup in stacked:
                del names[lookup]
            else:
                taken.append(lookup)
        take = call(attribute(_LOOKUPS, "take"), self._places(taken))
        if len(take.flat) > _LONGEST_TAKE:
            take = self._assign(self._preamble, self._namespace.claim("lookups"), take)
        self._preamble += unpacking([names[lookup] for lookup in taken], take)

    def _places(self, lookups: Iterable[Lookup | Target]) -> Expression:
        known: Sequence[Lookup | Target] = self._part.needs.lookups
        places = [known.index(lookup) for lookup in lookups]
        if len(places) > 3 and places == list(range(places[0], places[-1] + 1)):
            return call(Expression("range"), *places[:1] * bool(places[0]), places[-1] + 1)
        return literal(places)
