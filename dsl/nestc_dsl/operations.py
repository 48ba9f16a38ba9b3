"""Every operation of the dense graph. The language learns a new one from one entry here."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from nestc_dsl import limits, sequence_shapes, shapes
from nestc_dsl.options import (
    BELOW_ONE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Kind,
    Option,
    choice,
    list_of,
    or_unset,
    whole,
)

Role: TypeAlias = Literal["function", "operator", "loss", "metric", "implicit"]


@dataclass(frozen=True)
class Operation:
    """A call is written as the `leading` options, the operands, then the other options."""

    name: str
    operands: tuple[str, ...] = ()
    shape: shapes.Rule = shapes.same
    options: tuple[Option, ...] = ()
    role: Role = "function"
    leading: tuple[Option, ...] = ()
    optional: tuple[str, ...] = ()  # operands that may be left out, written after the options
    variadic: bool = False  # any number of operands may follow those named
    broadcasts: bool = True  # if any operand is for each token, the others are made so
    open_keywords: bool = False  # other keywords become options["keywords"]: (name, value) pairs
    pooling: Literal["sum", "mean"] | None = None  # straight over a lookup, the table does it
    target: Literal["binary", "class"] | None = None  # the second operand is 0 or 1, or a class id
    fills_target: bool = False  # a number as the last operand becomes a `full_like` of the first
    scores_table: bool = False  # the second operand is a table, and the third its target ids
    has_positions: bool = False  # options["longest"] is the `max` of the first operand's list
    has_parameters: bool = False
    is_random: bool = False
    mixes_samples: bool = False  # then it has the option `group`


_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{_IDENTIFIER}(\.{_IDENTIFIER})*"
_PATH = Kind(
    'a string of the form "package.module:Class"',
    lambda value: isinstance(value, str) and bool(re.fullmatch(f"{_DOTTED}:{_DOTTED}", value)),
)
_WIDTH = whole(1, limits.WIDTH)
_EPS = Option("eps", POSITIVE, 1e-5)
_WEIGHT = Option("weight", NON_NEGATIVE, 1.0)
MIXES = (
    "it mixes samples, so its result would depend on how a batch is split over ranks and "
    "micro-batches; `group = n` makes it work on runs of n consecutive samples, never split"
)
_GROUP = Option("group", whole(2, limits.BATCH), help=MIXES)
_BLOCK = (
    Option("layers", whole(1, limits.LAYERS), 1),
    Option("heads", _WIDTH, 1),
    Option("dropout", BELOW_ONE, 0.0),
)
_HIDDEN = Option("hidden", _WIDTH, None)
_X, _AB = ("x",), ("a", "b")
_loss = partial(Operation, options=(_WEIGHT,), role="loss")

_ALL = (
    # Nodes that the checker makes, with their types. No program calls them by name.
    Operation("input", role="implicit"),  # the float or floats input options["name"]
    Operation("number", role="implicit"),  # `type.value`; only ever an operand of an operator
    Operation("ids", role="implicit"),  # `type.ids`: a whole id expression, with no arguments
    Operation("lookup", ("ids",), role="implicit"),  # rows of the table options["table"]
    Operation("broadcast", _X, role="implicit"),  # each sample's vector, over `type.tokens`
    Operation("full_like", _X, role="implicit"),  # options["value"], in the shape of x
    # The rows of options["table"] that a step draws: options["count"] of them, or with None all.
    Operation("negatives", role="implicit"),
    # An operand of width 1 spreads over the other's width. At most one is a number.
    *(
        Operation(op, _AB, shapes.arithmetic, role="operator")
        for op in ("add", "sub", "mul", "div")
    ),
    Operation("neg", _X, role="operator"),
    # On ids, `last` and the drops fold into an `ids` node, so these nodes are always of vectors.
    Operation("sum", _X, shapes.pool, pooling="sum"),
    Operation("mean", _X, shapes.pool, pooling="mean"),
    Operation("last", _X, shapes.last),
    Operation("drop_first", _X, shapes.drop(1, 0)),
    Operation("drop_last", _X, shapes.drop(0, 1)),
    Operation("concat", ("a",), shapes.concat, variadic=True),
    Operation("dot", _AB, shapes.one_of_equals),
    Operation("dot_interaction", _AB, shapes.pairs, variadic=True),
    Operation("fm", _AB, shapes.one_of_equals, variadic=True),
    *(Operation(op, _X) for op in ("relu", "sigmoid", "tanh", "gelu", "silu", "log1p")),
    Operation("dropout", _X, options=(Option("p", BELOW_ONE, 0.5),), is_random=True),
    Operation("layer_norm", _X, options=(_EPS,), has_parameters=True),
    Operation(
        "batch_norm",
        _X,
        options=(_GROUP, _EPS, Option("momentum", FRACTION, 0.1)),
        has_parameters=True,
        mixes_samples=True,
    ),
    Operation("linear", _X, shapes.linear, (Option("n", _WIDTH),), has_parameters=True),
    Operation(
        "mlp",
        _X,
        shapes.mlp,
        (Option("widths", list_of(_WIDTH, 1, limits.LAYERS)),),
        has_parameters=True,
    ),
    Operation(
        "cross", _X, options=(Option("layers", whole(1, limits.LAYERS), 1),), has_parameters=True
    ),
    *(
        Operation(
            op,
            _X,
            sequence_shapes.block,
            _BLOCK if op == "hstu" else (*_BLOCK, _HIDDEN),
            optional=("times",),
            has_positions=True,
            has_parameters=True,
            is_random=True,
        )
        for op in ("transformer", "hstu", "fuxi")
    ),
    # Operands arrive as they are. With `per = token` the result follows the first list among them.
    Operation(
        "module",
        ("a",),
        shapes.module,
        (Option("out", _WIDTH), Option("per", choice("sample", "token"), "sample")),
        leading=(Option("path", _PATH),),
        variadic=True,
        broadcasts=False,
        open_keywords=True,
        has_parameters=True,
    ),
    # A loss has one value for each sample or token; `bce` and `mse` average over the width.
    _loss("bce", ("logits", "target"), shapes.against_target, target="binary", fills_target=True),
    _loss("mse", ("prediction", "target"), shapes.against_target, fills_target=True),
    _loss("cross_entropy", ("logits", "target"), shapes.cross_entropy, target="class"),
    # Their nodes have options["table"], and the targets' rows after the targets.
    Operation(
        "sampled_softmax",
        ("state", "table", "targets"),
        sequence_shapes.sampled_softmax,
        (
            Option("negatives", _WIDTH, 128),
            Option("temperature", POSITIVE, 0.05),
            _WEIGHT,
            Option("per", choice("step", "sample", "token"), "step"),
            Option("pool", or_unset(_WIDTH, "auto"), None),
            Option("dtype", choice("fp32", "fp16"), "fp32"),
            Option("group", or_unset(_GROUP.kind, "none"), None),
            Option("share", choice("targets", "logits"), None),
        ),
        "loss",
        scores_table=True,
        is_random=True,
        mixes_samples=True,
    ),
    *(
        Operation(
            op,
            ("query", "table", "target"),
            sequence_shapes.ranking,
            (Option("k", whole(1, limits.ROWS), 10),),
            "metric",
            optional=("exclude",),
            broadcasts=False,
            scores_table=True,
        )
        for op in ("hit_rate", "ndcg")
    ),
    *(
        Operation(op, ("logit", "label"), shapes.binary_metric, role="metric", target="binary")
        for op in ("auc", "logloss")
    ),
)

OPERATIONS = {operation.name: operation for operation in _ALL}
