"""The class `Dense` as a whole: its imports, its layers and a method for each pass."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nestc_codegen.dense.method import BODY, PAST, PASTS, ExtendMethod, Method, Names, RankMethod
from nestc_codegen.names import MODULE_ATTRIBUTES, Namespace
from nestc_codegen.operations import LOWERINGS
from nestc_codegen.operations.record import SEED, value_of
from nestc_codegen.passes import mask_slice, slices
from nestc_codegen.prefixes import cached_passes
from nestc_codegen.syntax import GENERATED, INDENT, Import, call, import_lines, literal, runtime
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Node, Program
from nestc_runtime.spec import RANK

_TEMPLATE_IMPORTS = frozenset(
    {
        Import("torch", "Tensor"),
        *(Import(GENERATED, n) for n in ("DenseGraph", "MicroBatch", "Output")),
    }
)
_TEMPLATE_NAMES = ("self", "batch", "len", "float")


@dataclass(frozen=True)
class DenseSource:
    """The lines that fill the template."""

    imports: frozenset[Import]
    layer_names: list[str]
    layers: list[str]
    losses: list[str]
    metrics: list[str]
    outputs: list[str]
    masks: list[str]  # empty if no loss has one
    extensions: Mapping[str, list[str]]  # by the name of the pass
    rank: list[str]  # empty if no prefix is cached

    def imports_from(self, package: str) -> list[str]:
        return import_lines(i for i in self.imports if i.module.partition(".")[0] == package)


def dense_source(program: Program) -> DenseSource:
    """A draft shows what the graph imports, which no local variable may then hide."""
    draft = _write(program, hidden=())
    return _write(program, hidden=(source.local for source in draft.imports))


def _write(program: Program, hidden: Iterable[str]) -> DenseSource:
    layers = _layer_names(program)
    names = names_for(program, hidden)
    train, evaluate, predict = (Method(part, names) for part in slices(program))
    losses = train.returning([train.value(loss.node) for loss in program.losses])
    metrics = evaluate.returning({m.name: evaluate.value(m.node) for m in program.metrics})
    outputs = _outputs(program, predict)
    masking = Method(masked := mask_slice(program), names)
    masks = masking.returning(list(map(masking.value, masked.roots))) if masked.roots else []
    constructors, imports = _constructors(layers, names)
    imports = imports.union(
        _TEMPLATE_IMPORTS, *(x.imports for x in (train, evaluate, predict, masking))
    )
    extensions, rank = {}, []
    if cached := cached_passes(program):
        extending = {x.extend: ExtendMethod(part, names) for x, part in cached.extensions.items()}
        ranking = RankMethod(cached.rank, names, cached.blocks)
        extensions = {name: method.lines for name, method in extending.items()}
        rank = _outputs(program, ranking)
        imports |= runtime("Past").imports | ranking.imports
        imports = imports.union(*(method.imports for method in extending.values()))
    respelled = {
        attribute: layers[node]
        for node, attribute in names.layers.items()
        if _has_parameters(node) and attribute != layers[node]
    }
    head = "layer_names: ClassVar[dict[str, str]] = "
    declaration = list(literal(respelled).lines(INDENT, head)) if respelled else []
    methods = losses, metrics, outputs, masks, extensions, rank
    return DenseSource(frozenset(imports), declaration, constructors, *methods)


def _outputs(program: Program, method: Method) -> list[str]:
    return method.returning(
        {o.name: value_of(o.node, method.value(o.node), method) for o in program.outputs}
    )


def _has_parameters(node: Node) -> bool:
    return OPERATIONS[node.op].has_parameters


def _layer_names(program: Program) -> dict[Node, str]:
    """The statement's own name if it has parameters, or else one like `hidden.dropout.0`."""
    names = {}
    earlier: Counter[str] = Counter()
    for node in program.nodes:
        if _has_parameters(node):
            owner = node.like or node
            assert owner.statement is not None
            names[owner] = owner.statement
        elif LOWERINGS[node.op].layer:
            stem = f"{node.statement or ''}.{node.op}"
            names[node] = f"{stem}.{earlier[stem]}"
            earlier[stem] += 1
    return names


def names_for(program: Program, hidden: Iterable[str]) -> Names:
    cached, layers = cached_passes(program), _layer_names(program)
    arguments = [PAST.flat, PASTS.flat] if cached else []
    methods = [RANK, *(prefix.extend for prefix in cached.extensions)] if cached else []
    namespace = Namespace([*_TEMPLATE_NAMES, *arguments, *hidden])
    lists = [declared.name for declared in program.inputs if declared.is_list]
    values = {node: name for name, node in reversed(list(program.values.items()))}
    values |= {
        node: str(node.options["name"])
        for node in program.nodes
        if node.op == "input" and not node.type.tokens
    }
    spelling = namespace.claim_all([*(i.name for i in program.inputs), *program.values])
    attributes = Namespace([*MODULE_ATTRIBUTES, *methods])
    owned = attributes.claim_all(name for node, name in layers.items() if _has_parameters(node))
    return Names(
        namespace,
        values={node: spelling[name] for node, name in values.items()},
        lists={name: spelling[name] for name in lists},
        layers={
            node: owned.get(name) or attributes.claim(name.removesuffix(".0").replace(".", "_"))
            for node, name in layers.items()
        },
    )


def _constructors(layers: Mapping[Node, str], names: Names) -> tuple[list[str], set[Import]]:
    lines: list[str] = []
    imports: set[Import] = set()
    for node, name in layers.items():
        entry, indent = LOWERINGS[node.op], BODY
        assert entry.layer is not None
        if entry.seeded:
            context = call(runtime("seeded"), SEED, name)
            lines += context.lines(indent, "with ", ":")
            imports |= context.imports
            indent += INDENT
        layer = entry.layer(node, name)
        lines += layer.lines(indent, f"self.{names.layers[node]} = ")
        imports |= layer.imports
    return lines, imports
