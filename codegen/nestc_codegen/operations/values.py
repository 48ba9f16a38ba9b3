"""The operations that hold no state: inputs, arithmetic, activations, and those on lists."""

from dataclasses import replace
from typing import cast

from nestc_codegen.operations.record import (
    BATCH,
    FUNCTIONAL,
    TORCH,
    Elementwise,
    Lowering,
    NodeSize,
    Scope,
    Writer,
    calling,
    lists_of,
    one_pass,
    unfused,
)
from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, literal, runtime, subscript
from nestc_dsl.program import Node, Number


def _variadic(function: Expression, **keywords: object) -> Writer:
    return lambda node, scope: call(function, list(scope.arguments(node)), **keywords)


def _operator(symbol: str, value: str, *gradients: str) -> Lowering:
    def write(node: Node, scope: Scope) -> Expression:
        return scope.operator(node, symbol, scope.arguments(node))

    return Lowering(write, one_pass, Elementwise(value, gradients), fresh=True)


def _supplied(node: Node, scope: Scope) -> Expression:
    return scope.supplied(node)


def _number(node: Node, scope: Scope) -> Expression:
    value = float(cast(Number, node.type).value)
    return literal(int(value) if value.is_integer() and 0 < abs(value) < 2**24 else value)


def _input(node: Node, scope: Scope) -> Expression:
    return subscript(attribute(BATCH, "floats"), node.options["name"])


def _full_like(node: Node, scope: Scope) -> Expression:
    return call(attribute(TORCH, "full_like"), *scope.arguments(node), node.options["value"])


def _relu(node: Node, scope: Scope) -> Expression:
    name = "relu_" if scope.may_overwrite(node.args[0]) else "relu"
    return call(attribute(TORCH, name), *scope.arguments(node))


def _broadcast(node: Node, scope: Scope) -> Expression:
    return call(attribute(scope.lists(node.type.tokens), "spread"), *scope.arguments(node))


def _over_tokens(node: Node, scope: Scope) -> Expression:
    """The method of `Lists` that has the operation's name."""
    method = attribute(scope.lists(node.args[0].type.tokens), node.op)
    return call(method, *scope.arguments(node), *lists_of(node, scope))


def _sum(node: Node, scope: Scope) -> Expression:
    return scope.supplied(node) if node.args[0].op == "lookup" else _over_tokens(node, scope)


def _mean(node: Node, scope: Scope) -> Expression:
    if node.args[0].op != "lookup":
        return _over_tokens(node, scope)
    divisors = attribute(scope.lists(node.args[0].type.tokens), "divisors")
    return scope.operator(node, "/", [scope.supplied(node), divisors])


def _pairs_size(node: Node) -> NodeSize:
    stacked = len(node.args) * width(node.args[0])
    return NodeSize(len(node.args) * stacked, stacked + width(node), launches=3)


LOWERINGS = {
    "input": unfused(_input),
    "number": unfused(_number),
    **dict.fromkeys(("ids", "lookup", "negatives"), unfused(_supplied)),
    "broadcast": unfused(_broadcast),
    "full_like": unfused(_full_like),
    "add": _operator("+", "{0} + {1}", "{d}", "{d}"),
    "sub": _operator("-", "{0} - {1}", "{d}", "-{d}"),
    "mul": _operator("*", "{0} * {1}", "{d} * {1}", "{d} * {0}"),
    "div": _operator("/", "{0} / {1}", "{d} / {1}", "-{d} * ({y} / {1})"),
    "neg": _operator("-", "-{0}", "-{d}"),
    "relu": Lowering(_relu, one_pass, Elementwise("gate({0}, {0})", ("gate({y}, {d})",))),
    # torch's own exp, tanh and erf are faster and more exact than any that numba could inline.
    **{op: unfused(calling(attribute(TORCH, op))) for op in ("sigmoid", "tanh", "log1p")},
    **{op: unfused(calling(attribute(FUNCTIONAL, op))) for op in ("gelu", "silu")},
    "sum": Lowering(_sum, one_pass, "pool"),
    "mean": Lowering(_mean, one_pass, "pool"),
    **dict.fromkeys(("last", "drop_first", "drop_last"), unfused(_over_tokens)),
    "concat": replace(unfused(_variadic(attribute(TORCH, "cat"), dim=1)), fresh=True),
    "dot": unfused(calling(runtime("products.dot"))),
    "fm": unfused(_variadic(runtime("products.fm"))),
    "dot_interaction": Lowering(
        _variadic(runtime("products.dot_interaction")), _pairs_size, "pairs"
    ),
}
