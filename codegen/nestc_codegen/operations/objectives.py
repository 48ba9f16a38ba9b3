"""The losses, each written as a sum, and the metrics, each as the arguments that it scores."""

from typing import cast

from nestc_codegen.operations.record import (
    BATCH,
    SEED,
    Lowering,
    NodeSize,
    Scope,
    calling,
    given,
    lists_of,
    unfused,
)
from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, literal, runtime
from nestc_dsl.program import Index, Node


def _absent(node: Node, scope: Scope) -> dict[str, object]:
    """Says which samples have no target, where that is the last of a list."""
    ids = cast(Index, node.args[1].type).ids
    return {"absent": attribute(scope.lists(ids), "empty")} if ids.last else {}


def _cross_entropy(node: Node, scope: Scope) -> Expression:
    function = runtime("loss.cross_entropy")
    return call(function, *scope.arguments(node), scope.supplied(node), **_absent(node, scope))


def _build_softmax(node: Node, name: str) -> Expression:
    options = given(node, "negatives", "temperature", "per", "dtype", "group", "share")
    return call(runtime("SampledSoftmax"), SEED, name, **options)


def _call_softmax(node: Node, scope: Scope) -> Expression:
    state, rows, drawn = scope.arguments(node)
    lists = lists_of(node, scope)
    candidates = (rows, scope.supplied(node.args[1])), (drawn, scope.supplied(node))
    return call(scope.layer(node), state, *candidates, BATCH, *lists, **_absent(node, scope))


def _softmax_size(node: Node) -> NodeSize:
    scores, size = 1 + cast(int, node.options["negatives"]), width(node.args[0])
    return NodeSize(scores * size, scores + 2 * size, launches=10)


def _queries(node: Node, scope: Scope) -> Expression:
    query, rows = scope.arguments(node)
    keywords = _absent(node, scope)
    for excluded in node.args[3:]:
        lengths = attribute(scope.lists(excluded.type.tokens), "lengths")
        keywords["exclude"] = scope.supplied(excluded), lengths
    return call(runtime("Queries.of"), query, (rows, scope.supplied(node.args[1])), **keywords)


def _scored(node: Node, scope: Scope) -> Expression:
    return literal(tuple(scope.arguments(node)))


LOWERINGS = {
    **{op: unfused(calling(runtime(f"loss.{op}"))) for op in ("bce", "mse")},
    "cross_entropy": unfused(_cross_entropy),
    "sampled_softmax": Lowering(_call_softmax, _softmax_size, None, _build_softmax),
    **dict.fromkeys(("auc", "logloss"), unfused(_scored)),
    **dict.fromkeys(("hit_rate", "ndcg"), unfused(_queries)),
}
