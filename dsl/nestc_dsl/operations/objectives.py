"""The operations that end the graph: losses, metrics and `top_k`."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from nestc_dsl import limits
from nestc_dsl.operations.record import (
    GROUP,
    WIDTH,
    Keyword,
    Operation,
    ShapeError,
    describe,
    equal_vectors,
    need_list_of_ids,
    one_of_equals,
    vector,
)
from nestc_dsl.options import NON_NEGATIVE, POSITIVE, Option, choice, or_unset, whole
from nestc_dsl.program import Index, Options, Type, Vector


def cross_entropy(operands: Sequence[Type], options: Options) -> Type:
    logits, target = vector(operands), operands[1]
    if not isinstance(target, Index):
        help = "declare the class as `input NAME : id`"
        raise ShapeError(f"needs ids as its target, but this is {describe(target)}", 1, help)
    if logits.width < 2:
        help = "for one logit and a label of 0 or 1, use `bce`"
        raise ShapeError("needs a logit for each class, but this has width 1", 0, help)
    if logits.tokens and not target.tokens:
        raise ShapeError("has logits for each token, but one target for each sample", 1)
    return Vector(1, logits.tokens)


def against_target(operands: Sequence[Type], options: Options) -> Type:
    if isinstance(operands[1], Index):
        message = f"needs a vector as its target, but this is {describe(operands[1])}"
        raise ShapeError(message, 1, "declare the label as `input NAME : float`")
    return one_of_equals(operands, options)


def average(operands: Sequence[Type], options: Options) -> Type:
    return Vector(1, vector(operands).tokens)


def in_batch_softmax(operands: Sequence[Type], options: Options) -> Type:
    if equal_vectors(operands).tokens:
        help = "pool a list first, with `mean`, `sum` or `last`"
        raise ShapeError("needs one vector a sample on each side, not a list's", None, help)
    return Vector(1)


def sampled_softmax(operands: Sequence[Type], options: Options) -> Type:
    """Of a state, the targets' ids, their rows, and the rows drawn."""
    state = _query(operands)
    if state.tokens and not operands[1].tokens:
        help = "use `last(state)`, or a list of targets such as `drop_first(history)`"
        raise ShapeError("has a state for each token, but one target for each sample", 1, help)
    return Vector(1, state.tokens)


def binary_metric(operands: Sequence[Type], options: Options) -> Type:
    width = vector(operands).width
    if width != 1:
        raise ShapeError(f"needs one logit, but this has width {width}")
    return against_target(operands, options)


def ranking(operands: Sequence[Type], options: Options) -> Type:
    """Of a query, the target's id, its row, and perhaps the ids to exclude."""
    _query(operands)
    for place, noun in enumerate(("query", "target")):
        if operands[place].tokens:
            message = f"needs one {noun} a sample, but this is {describe(operands[place])}"
            raise ShapeError(message, place, "take the list's `last(...)`")
    if len(operands) > 3:
        need_list_of_ids(operands, 3, "ids to `exclude`")
    return Vector(1)


def top_k(operands: Sequence[Type], options: Options) -> Type:
    """Of a query, and perhaps the ids to exclude."""
    k, rows = cast(int, options["k"]), cast(int | None, options["rows"])
    if _query(operands, cast(int, options["dim"])).tokens:
        message = f"needs one query a sample, but this is {describe(operands[0])}"
        raise ShapeError(message, 0, "take the list's `last(...)`")
    if rows is not None and k > rows:
        raise ShapeError(f"asks for {k:,} ids, but `{options['table']}` has {rows:,} rows", None)
    if len(operands) > 1:
        need_list_of_ids(operands, 1, "ids to `exclude`")
    return Vector(k)


def _query(operands: Sequence[Type], dim: int | None = None) -> Vector:
    """The rows that it is compared with have the width `dim`, or else that of the third operand."""
    query, dim = vector(operands), dim or vector(operands, 2).width
    if query.width != dim:
        message = f"compares this, of width {query.width}, with rows of width {dim}"
        raise ShapeError(message, 0, f"project it with `linear(x, {dim})`")
    return query


_PER_SAMPLE = "`weight` scales the whole loss; `sample_weight` gives each sample its own"
_WEIGHT = Option("weight", NON_NEGATIVE, 1.0, instead=_PER_SAMPLE)
_TEMPERATURE = Option("temperature", POSITIVE, 0.05)
_PER_TERM = (Keyword("sample_weight"), Keyword("mask", inputs_only=True))
_loss = partial(Operation, options=(_WEIGHT,), role="loss", keywords=_PER_TERM)
_metric = partial(Operation, role="metric", keywords=_PER_TERM)
_binary_metric = partial(
    _metric, operands=("logit", "label"), shape=binary_metric, target="probability"
)

ALL = (
    # A loss has one value for each sample or token; where it is wider, that is its mean.
    _loss("bce", ("logits", "target"), against_target, target="probability", fills_target=True),
    _loss("mse", ("prediction", "target"), against_target, fills_target=True),
    _loss("cross_entropy", ("logits", "target"), cross_entropy, target="class"),
    _loss("average", ("x",), average),
    _loss(
        "in_batch_softmax",
        ("u", "v"),
        in_batch_softmax,
        options=(GROUP, _TEMPERATURE, _WEIGHT),
        keywords=(Keyword("ids", "id"), Keyword("log_q"), *_PER_TERM),
    ),
    # Their nodes have options["table"], and the targets' rows after the targets.
    Operation(
        "sampled_softmax",
        ("state", "table", "targets"),
        sampled_softmax,
        (
            Option("negatives", WIDTH, 128),
            _TEMPERATURE,
            _WEIGHT,
            Option("per", choice("step", "sample", "token"), "step"),
            Option("pool", or_unset(WIDTH, "auto"), None),
            Option("dtype", choice("fp32", "fp16"), "fp32"),
            Option("group", or_unset(GROUP.kind, "none"), None),
            Option("share", choice("targets", "logits"), None),
        ),
        "loss",
        keywords=_PER_TERM,
        scores_table=True,
        is_random=True,
    ),
    *(
        _metric(
            op,
            ("query", "table", "target"),
            ranking,
            (Option("k", whole(1, limits.ROWS), 10),),
            optional=("exclude",),
            broadcasts=False,
            scores_table=True,
            best="max",
        )
        for op in ("hit_rate", "ndcg")
    ),
    _binary_metric("auc", target="binary", keywords=(Keyword("by", "id"), *_PER_TERM), best="max"),
    _binary_metric("logloss", best="min"),
    _binary_metric("ne", best="min"),
    _binary_metric("calibration", best="one"),
    _metric(
        "mse_metric",
        ("prediction", "target"),
        against_target,
        written="mse",
        fills_target=True,
        best="min",
    ),
    _metric("average_metric", ("x",), average, written="average"),
    # Its node has options["table"], and that table's "dim" and "rows".
    Operation(
        "top_k",
        ("query", "table"),
        top_k,
        (Option("k", WIDTH),),
        "output",
        optional=("exclude",),
        broadcasts=False,
        scores_table=True,
    ),
)
