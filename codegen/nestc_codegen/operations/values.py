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
    given,
    is_absent,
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


def _formula(function: str, value: str, gradient: str) -> Lowering:
    return Lowering(calling(attribute(TORCH, function)), one_pass, Elementwise(value, (gradient,)))


def _supplied(node: Node, scope: Scope) -> Expression:
    return scope.supplied(node)


def _number(node: Node, scope: Scope) -> Expression:
    value = float(cast(Number, node.type).value)
    return literal(int(value) if value.is_integer() and 0 < abs(value) < 2**24 else value)


def _input(node: Node, scope: Scope) -> Expression:
    if node.type.tokens:
        return scope.supplied(node)
    return subscript(attribute(BATCH, "floats"), node.options["name"])


def _full_like(node: Node, scope: Scope) -> Expression:
    return call(attribute(TORCH, "full_like"), *scope.arguments(node), node.options["value"])


def _constant(node: Node, scope: Scope) -> Expression:
    return call(runtime("functions.constant"), BATCH, node.options["value"])


def _comparison(function: str, mirrored: str) -> Lowering:
    """An id that is absent, being the last of an empty list, compares as a NaN would."""

    def write(node: Node, scope: Scope) -> Expression:
        tokens, of_ids = node.type.tokens, any(x.op == "ids" for x in node.args)
        sides = [
            literal(int(x.type.value))
            if of_ids and isinstance(x.type, Number)
            else scope.aligned(x, tokens)
            for x in node.args
        ]
        flipped = node.args[0].op == "number"  # torch takes a number only on the right
        name, sides = (mirrored, sides[::-1]) if flipped else (function, sides)
        holds = call(attribute(TORCH, name), *sides)
        for absent in filter(None, (is_absent(x, scope) for x in node.args)):
            absent = call(attribute(scope.lists(tokens), "spread"), absent) if tokens else absent
            holds = call(attribute(TORCH, "masked_fill"), holds, absent, function == "ne")
        return call(runtime("functions.indicator"), holds)

    return unfused(write)


def _clamp(node: Node, scope: Scope) -> Expression:
    return call(attribute(TORCH, "clamp"), *scope.arguments(node), **given(node, "min", "max"))


def _slice(node: Node, scope: Scope) -> Expression:
    start = node.options["start"]
    return call(attribute(TORCH, "narrow"), *scope.arguments(node), 1, start, width(node))


def _softmax(node: Node, scope: Scope) -> Expression:
    if node.options["over"] == "tokens":
        return call(attribute(scope.lists(node.type.tokens), "softmax"), *scope.arguments(node))
    return call(attribute(TORCH, "softmax"), *scope.arguments(node), dim=1)


def _length(node: Node, scope: Scope) -> Expression:
    return attribute(scope.lists(node.args[0].type.tokens), "float_lengths")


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
    "constant": unfused(_constant),
    "add": _operator("+", "{0} + {1}", "{d}", "{d}"),
    "sub": _operator("-", "{0} - {1}", "{d}", "-{d}"),
    "mul": _operator("*", "{0} * {1}", "{d} * {1}", "{d} * {0}"),
    "div": _operator("/", "{0} / {1}", "{d} / {1}", "-{d} * ({y} / {1})"),
    "neg": _operator("-", "-{0}", "-{d}"),
    "less": _comparison("lt", "gt"),
    "less_equal": _comparison("le", "ge"),
    "greater": _comparison("gt", "lt"),
    "greater_equal": _comparison("ge", "le"),
    "equal": _comparison("eq", "eq"),
    "not_equal": _comparison("ne", "ne"),
    "where": unfused(calling(runtime("functions.where"))),
    "clamp": unfused(_clamp),
    "abs": _formula("abs", "gate({0}, {0}) - gate(-{0}, {0})", "gate({0}, {d}) - gate(-{0}, {d})"),
    "sqrt": _formula("sqrt", "sqrt({0})", "{d} / ({y} + {y})"),
    "relu": Lowering(_relu, one_pass, Elementwise("gate({0}, {0})", ("gate({y}, {d})",))),
    # torch's own exp, tanh and erf are faster and more exact than any that numba could inline.
    **{
        op: unfused(calling(attribute(TORCH, op)))
        for op in ("sigmoid", "tanh", "exp", "log", "log1p")
    },
    **{op: unfused(calling(attribute(FUNCTIONAL, op))) for op in ("gelu", "silu", "softplus")},
    "normalize": unfused(calling(attribute(FUNCTIONAL, "normalize"))),
    "stop_gradient": unfused(calling(attribute(TORCH, "detach"))),
    "softmax": unfused(_softmax),
    "slice": unfused(_slice),
    "length": unfused(_length),
    "sum": Lowering(_sum, one_pass, "pool"),
    "mean": Lowering(_mean, one_pass, "pool"),
    **dict.fromkeys(("max", "last", "drop_first", "drop_last"), unfused(_over_tokens)),
    "concat": replace(unfused(_variadic(attribute(TORCH, "cat"), dim=1)), fresh=True),
    "dot": unfused(calling(runtime("products.dot"))),
    "fm": unfused(_variadic(runtime("products.fm"))),
    "dot_interaction": Lowering(
        _variadic(runtime("products.dot_interaction")), _pairs_size, "pairs"
    ),
}
