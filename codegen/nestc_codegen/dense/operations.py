"""How each operation of the language is written in torch. A new one needs one entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, imported, literal, subscript
from nestc_dsl.program import Constant, Ids, Index, Node, Number

BATCH = Expression("batch")
SEED = Expression("seed")
_TORCH = imported("torch")
_NN = imported("torch", "nn")
_FUNCTIONAL = imported("torch.nn", "functional")


class Scope(Protocol):
    """What an operation may ask of the method that it is written in."""

    def arguments(self, node: Node) -> Sequence[Expression]: ...

    def supplied(self, node: Node) -> Expression:
        """The lookup or target that the runtime supplies for this node."""

    def layer(self, node: Node) -> Expression: ...

    def lists(self, tokens: Ids | None) -> Expression:
        """The runtime's `Lists` for these tokens."""

    def may_overwrite(self, node: Node) -> bool: ...

    def operator(self, node: Node, symbol: str, operands: Sequence[Expression]) -> Expression:
        """Arithmetic that fits on one line."""


@dataclass(frozen=True)
class Torch:
    write: Callable[[Node, Scope], Expression]
    layer: Callable[[Node, str], Expression] | None = None  # its constructor, given its name
    seeded: bool = False  # that constructor draws from torch's generator
    fresh: bool = False  # its result is a new tensor, which its own gradient does not read


def runtime(module: str, name: str) -> Expression:
    return imported(f"nestc_runtime.dense.{module}", name)


def value_of(node: Node, value: Expression, scope: Scope) -> Expression:
    """A value as users see it: tokens are `(values, lengths)`."""
    tokens = node.type.tokens
    return literal((value, attribute(scope.lists(tokens), "lengths"))) if tokens else value


def _function(function: Expression) -> Torch:
    return Torch(lambda node, scope: call(function, *scope.arguments(node)))


def _variadic(function: Expression, **keywords: object) -> Torch:
    return Torch(lambda node, scope: call(function, list(scope.arguments(node)), **keywords))


def _operator(symbol: str) -> Torch:
    return Torch(
        lambda node, scope: scope.operator(node, symbol, scope.arguments(node)), fresh=True
    )


def _layer(constructor: Callable[[Node, str], Expression], seeded: bool = True) -> Torch:
    def write(node: Node, scope: Scope) -> Expression:
        return call(scope.layer(node), *scope.arguments(node))

    return Torch(write, constructor, seeded, fresh=True)


def _placed_layer(constructor: Callable[[Node, str], Expression]) -> Torch:
    """A layer that must know where each sample and token lies in the global batch."""

    def write(node: Node, scope: Scope) -> Expression:
        lists = [scope.lists(node.type.tokens)] if node.type.tokens else []
        return call(scope.layer(node), *scope.arguments(node), BATCH, *lists)

    return Torch(write, constructor)


def _built(kind: Expression, *options: str) -> Callable[[Node, str], Expression]:
    """A constructor that takes the input's width, then the options named, as keywords."""

    def constructor(node: Node, name: str) -> Expression:
        keywords = {option: _listed(node.options[option]) for option in options}
        return call(kind, width(node.args[0]), **keywords)

    return constructor


def _listed(constant: Constant) -> object:
    """What a program writes in square brackets is a list in Python too."""
    return list(map(_listed, constant)) if isinstance(constant, tuple) else constant


def _number(node: Node, scope: Scope) -> Expression:
    value = float(cast(Number, node.type).value)
    return literal(int(value) if value.is_integer() and 0 < abs(value) < 2**24 else value)


def _input(node: Node, scope: Scope) -> Expression:
    return subscript(attribute(BATCH, "floats"), node.options["name"])


def _full_like(node: Node, scope: Scope) -> Expression:
    return call(attribute(_TORCH, "full_like"), *scope.arguments(node), node.options["value"])


def _relu(node: Node, scope: Scope) -> Expression:
    name = "relu_" if scope.may_overwrite(node.args[0]) else "relu"
    return call(attribute(_TORCH, name), *scope.arguments(node))


def _broadcast(node: Node, scope: Scope) -> Expression:
    return call(attribute(scope.lists(node.type.tokens), "spread"), *scope.arguments(node))


def _over_tokens(node: Node, scope: Scope) -> Expression:
    method = attribute(scope.lists(node.args[0].type.tokens), node.op)
    shorter = [scope.lists(node.type.tokens)] if node.type.tokens else []
    return call(method, *scope.arguments(node), *shorter)


def _sum(node: Node, scope: Scope) -> Expression:
    return scope.supplied(node) if node.args[0].op == "lookup" else _over_tokens(node, scope)


def _mean(node: Node, scope: Scope) -> Expression:
    if node.args[0].op != "lookup":
        return _over_tokens(node, scope)
    divisors = attribute(scope.lists(node.args[0].type.tokens), "divisors")
    return scope.operator(node, "/", [scope.supplied(node), divisors])


def _linear(node: Node, name: str) -> Expression:
    return call(attribute(_NN, "Linear"), width(node.args[0]), width(node))


def _dropout(node: Node, name: str) -> Expression:
    return call(runtime("dropout", "Dropout"), node.options["p"], SEED, name)


def _load_module(node: Node, name: str) -> Expression:
    pairs = cast(Sequence[tuple[str, Constant]], node.options["keywords"])
    keywords = [{key: _listed(value) for key, value in pairs}] if pairs else []
    return call(runtime("modules", "load_module"), SEED, name, node.options["path"], *keywords)


def _call_module(node: Node, scope: Scope) -> Expression:
    pairs = zip(node.args, scope.arguments(node), strict=True)
    arguments = [value_of(argument, value, scope) for argument, value in pairs]
    keywords = {"out": width(node), **({"per_token": True} if node.type.tokens else {})}
    function = runtime("modules", "call_module")
    return call(function, scope.layer(node), node.statement, arguments, **keywords)


def _cross_entropy(node: Node, scope: Scope) -> Expression:
    function = runtime("losses", "cross_entropy")
    return call(function, *scope.arguments(node), scope.supplied(node), **_absent(node, scope))


def _absent(node: Node, scope: Scope) -> dict[str, object]:
    """Says which samples have no target, where that is the last of a list."""
    ids = cast(Index, node.args[1].type).ids
    return {"absent": attribute(scope.lists(ids), "empty")} if ids.last else {}


def _sequences(module: str, name: str) -> Expression:
    return imported(f"nestc_runtime.sequences.{module}", name)


def _given(node: Node, *names: str) -> dict[str, object]:
    return {name: node.options[name] for name in names if node.options.get(name) is not None}


def _block(kind: str) -> Torch:
    def constructor(node: Node, name: str) -> Expression:
        options = _given(node, "longest", "layers", "heads", "dropout", "hidden")
        timed = {"timed": True} if len(node.args) > 1 else {}
        return call(_sequences("blocks", kind), width(node), SEED, name, **options, **timed)

    def write(node: Node, scope: Scope) -> Expression:
        lists, times = scope.lists(node.type.tokens), map(scope.supplied, node.args[1:])
        return call(scope.layer(node), *scope.arguments(node), BATCH, lists, *times)

    return Torch(write, constructor, seeded=True)


def _build_softmax(node: Node, name: str) -> Expression:
    options = _given(node, "negatives", "temperature", "per", "dtype", "group", "share")
    return call(_sequences("softmax", "SampledSoftmax"), SEED, name, **options)


def _call_softmax(node: Node, scope: Scope) -> Expression:
    state, rows, drawn = scope.arguments(node)
    lists = [scope.lists(node.type.tokens)] if node.type.tokens else []
    candidates = (rows, scope.supplied(node.args[1])), (drawn, scope.supplied(node))
    return call(scope.layer(node), state, *candidates, BATCH, *lists, **_absent(node, scope))


def _queries(node: Node, scope: Scope) -> Expression:
    query, rows = scope.arguments(node)
    keywords = _absent(node, scope)
    for excluded in node.args[3:]:
        lengths = attribute(scope.lists(excluded.type.tokens), "lengths")
        keywords["exclude"] = scope.supplied(excluded), lengths
    maker = attribute(_sequences("queries", "Queries"), "of")
    return call(maker, query, (rows, scope.supplied(node.args[1])), **keywords)


_METRIC = Torch(lambda node, scope: literal(tuple(scope.arguments(node))))

TORCH = {
    "input": Torch(_input),
    "number": Torch(_number),
    **dict.fromkeys(("lookup", "negatives"), Torch(lambda node, scope: scope.supplied(node))),
    "broadcast": Torch(_broadcast),
    "full_like": Torch(_full_like),
    "add": _operator("+"),
    "sub": _operator("-"),
    "mul": _operator("*"),
    "div": _operator("/"),
    "neg": _operator("-"),
    "sum": Torch(_sum),
    "mean": Torch(_mean),
    **dict.fromkeys(("last", "drop_first", "drop_last"), Torch(_over_tokens)),
    "concat": replace(_variadic(attribute(_TORCH, "cat"), dim=1), fresh=True),
    "dot": _function(runtime("products", "dot")),
    **{op: _variadic(runtime("products", op)) for op in ("dot_interaction", "fm")},
    "relu": Torch(_relu),
    **{op: _function(attribute(_TORCH, op)) for op in ("sigmoid", "tanh", "log1p")},
    **{op: _function(attribute(_FUNCTIONAL, op)) for op in ("gelu", "silu")},
    "dropout": _placed_layer(_dropout),
    "layer_norm": _layer(_built(attribute(_NN, "LayerNorm"), "eps"), seeded=False),
    "batch_norm": _placed_layer(
        _built(runtime("batch_norm", "BatchNorm"), "group", "eps", "momentum")
    ),
    "linear": _layer(_linear),
    "mlp": _layer(_built(runtime("layers", "MLP"), "widths")),
    "cross": _layer(_built(runtime("layers", "Cross"), "layers")),
    **{kind.lower(): _block(kind) for kind in ("Transformer", "HSTU", "FuXi")},
    "module": Torch(_call_module, _load_module),
    **{op: _function(runtime("losses", op)) for op in ("bce", "mse")},
    "cross_entropy": Torch(_cross_entropy),
    "sampled_softmax": Torch(_call_softmax, _build_softmax),
    **dict.fromkeys(("auc", "logloss"), _METRIC),
    **dict.fromkeys(("hit_rate", "ndcg"), Torch(_queries)),
}
