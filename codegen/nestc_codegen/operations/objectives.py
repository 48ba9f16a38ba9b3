"""The losses, each written as a sum; the metrics and `top_k`, each as what the runtime scores."""

from typing import cast

from nestc_codegen.operations.record import (
    BATCH,
    SEED,
    Lowering,
    NodeSize,
    Scope,
    given,
    is_absent,
    keywords_of,
    lists_of,
    unfused,
)
from nestc_codegen.passes import width
from nestc_codegen.syntax import Expression, attribute, call, runtime
from nestc_dsl.program import Node


def _absent(ids: Node | None, scope: Scope) -> dict[str, object]:
    absent = ids and is_absent(ids, scope)
    return {"absent": absent} if absent else {}


def _loss(node: Node, scope: Scope, *more: object, **keywords: object) -> Expression:
    """Calls the runtime's loss of the same name."""
    function = runtime(f"loss.{node.op}")
    return call(function, *scope.arguments(node), *more, **keywords, **keywords_of(node, scope))


def _cross_entropy(node: Node, scope: Scope) -> Expression:
    return _loss(node, scope, scope.supplied(node), **_absent(node.args[1], scope))


def _in_batch_softmax(node: Node, scope: Scope) -> Expression:
    options = given(node, "group", "temperature") | _absent(node.keywords.get("ids"), scope)
    return _loss(node, scope, attribute(BATCH, "places"), **options)


def _in_batch_size(node: Node) -> NodeSize:
    scores, size = cast(int, node.options["group"]), width(node.args[0])
    return NodeSize(scores * size, 2 * scores + 4 * size, launches=12)


def _build_softmax(node: Node, name: str) -> Expression:
    options = given(node, "negatives", "temperature", "per", "dtype", "group", "share")
    return call(runtime("SampledSoftmax"), SEED, name, **options)


def _call_softmax(node: Node, scope: Scope) -> Expression:
    state, rows, drawn = scope.arguments(node)
    lists = lists_of(node, scope)
    candidates = (rows, scope.supplied(node.args[1])), (drawn, scope.supplied(node))
    keywords = _absent(node.args[1], scope) | keywords_of(node, scope)
    return call(scope.layer(node), state, *candidates, BATCH, *lists, **keywords)


def _softmax_size(node: Node) -> NodeSize:
    scores, size = 1 + cast(int, node.options["negatives"]), width(node.args[0])
    return NodeSize(scores * size, scores + 2 * size, launches=10)


def _exclude(node: Node, place: int, scope: Scope) -> dict[str, object]:
    """The ids to exclude and their lengths, if the node has an operand at that place."""
    if len(node.operands) <= place:
        return {}
    ids = node.operands[place]
    return {"exclude": (scope.supplied(ids), attribute(scope.lists(ids.type.tokens), "lengths"))}


def _queries(node: Node, scope: Scope) -> Expression:
    query, rows = scope.arguments(node)
    keywords = _absent(node.args[1], scope) | _exclude(node, 3, scope)
    keywords |= keywords_of(node, scope) | {"places": attribute(BATCH, "places")}
    return call(runtime("Queries.of"), query, (rows, scope.supplied(node.args[1])), **keywords)


def _top_k(node: Node, scope: Scope) -> Expression:
    return call(runtime("Search.pack"), *scope.arguments(node), **_exclude(node, 1, scope))


def _scored(node: Node, scope: Scope) -> Expression:
    keywords = keywords_of(node, scope) | _absent(node.keywords.get("by"), scope)
    if node.type.tokens:
        keywords["lists"] = scope.lists(node.type.tokens)
    places = attribute(BATCH, "places")
    return call(runtime("Scored.of"), places, *scope.arguments(node), **keywords)


LOWERINGS = {
    **dict.fromkeys(("bce", "mse", "average"), unfused(_loss)),
    "in_batch_softmax": Lowering(_in_batch_softmax, _in_batch_size, None),
    "cross_entropy": unfused(_cross_entropy),
    "sampled_softmax": Lowering(_call_softmax, _softmax_size, "picks", _build_softmax),
    **dict.fromkeys(("auc", "logloss", "ne", "calibration"), unfused(_scored)),
    **dict.fromkeys(("mse_metric", "average_metric"), unfused(_scored)),
    **dict.fromkeys(("hit_rate", "ndcg"), unfused(_queries)),
    "top_k": unfused(_top_k),
}
