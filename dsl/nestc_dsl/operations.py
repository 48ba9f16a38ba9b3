"""Every operation of the dense graph. The language learns a new one from one entry here."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, cast

from nestc_dsl import limits, sequence_shapes, shapes
from nestc_dsl.options import (
    BELOW_ONE,
    FRACTION,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    Kind,
    Option,
    choice,
    list_of,
    or_unset,
    whole,
)
from nestc_dsl.program import Options

Role: TypeAlias = Literal["function", "operator", "loss", "metric", "output", "implicit"]
Target: TypeAlias = Literal["probability", "binary", "class"]
"""A label from 0 to 1; any number, which is cut at 0.5; or a class's id."""


@dataclass(frozen=True)
class Keyword:
    """An optional operand, given by name, with one value for each sample or token of the result."""

    name: str
    holds: Literal["float", "id"] = "float"
    inputs_only: bool = False  # it may depend on no weight, and on nothing random


SAMPLE_WEIGHT, MASK = Keyword("sample_weight"), Keyword("mask", inputs_only=True)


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
    keywords: tuple[Keyword, ...] = ()
    written: str | None = None  # its name in programs, if an operation of another role has it too
    variadic: bool = False  # any number of operands may follow those named
    broadcasts: bool = True  # if any operand is for each token, the others are made so
    open_keywords: bool = False  # other keywords become options["keywords"]: (name, value) pairs
    pooling: Literal["sum", "mean"] | None = None  # straight over a lookup, the table does it
    target: Target | None = None  # what the second operand is
    fills_target: bool = False  # a number as the last operand becomes a `full_like` of the first
    has_condition: bool = False  # a number as the first operand becomes a `constant`
    compares: bool = False  # its operands may be ids
    reads_lengths: bool = False  # of its operand, and nothing else, so that becomes an `ids` node
    id_count: Callable[[Options], int] | None = None  # it makes new ids, below this, from inputs
    passes_gradient: bool = True
    copies: bool = False  # its result holds every value of its operands, unchanged
    scores_table: bool = False  # the second operand is a table, and any third its target ids
    has_positions: bool = False  # options["longest"] is the `max` of the first operand's list
    has_parameters: bool = False  # then it takes `like = NAME`
    is_random: bool = False
    mixes_tokens: bool = False  # a token's result may depend on others, unless `over = width`
    mixes_samples: bool = False  # then it has the option `group`
    best: Literal["max", "min", "one"] | None = None  # of a metric's values; if None, users say

    @property
    def spelling(self) -> str:
        return self.written or self.name


_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{_IDENTIFIER}(\.{_IDENTIFIER})*"
_PATH = Kind(
    'a string of the form "package.module:Class"',
    lambda value: isinstance(value, str) and bool(re.fullmatch(f"{_DOTTED}:{_DOTTED}", value)),
)
_WIDTH = whole(1, limits.WIDTH)
_COLUMN, _BOUND = whole(0, limits.WIDTH), or_unset(NUMBER, "none")
_EXACT_NUMBER = Kind(NUMBER.description, NUMBER.accepts)  # a whole one stays whole
_EPS = Option("eps", POSITIVE, 1e-5)
_PER_SAMPLE = "`weight` scales the whole loss; `sample_weight` gives each sample its own"
_WEIGHT = Option("weight", NON_NEGATIVE, 1.0, instead=_PER_SAMPLE)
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
_TEMPERATURE = Option("temperature", POSITIVE, 0.05)
_PER_TERM = (SAMPLE_WEIGHT, MASK)
_loss = partial(Operation, options=(_WEIGHT,), role="loss", keywords=_PER_TERM)
_metric = partial(Operation, role="metric", keywords=_PER_TERM)
_binary_metric = partial(
    _metric, operands=("logit", "label"), shape=shapes.binary_metric, target="probability"
)
COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
}

_ALL = (
    # Nodes that the checker makes, with their types. No program calls them by name.
    Operation("input", role="implicit"),  # the float or floats input options["name"]
    Operation("number", role="implicit"),  # `type.value`; only ever an operand of an operator
    Operation("ids", role="implicit"),  # `type.ids`: a whole id expression, with no arguments
    Operation("lookup", ("ids",), role="implicit"),  # rows of the table options["table"]
    Operation("broadcast", _X, role="implicit", copies=True),  # x, over `type.tokens`
    Operation("full_like", _X, role="implicit"),  # options["value"], in the shape of x
    Operation("constant", role="implicit"),  # options["value"], for each sample
    # The rows of options["table"] that a step draws: options["count"] of them, or with None all.
    Operation("negatives", role="implicit"),
    # An operand of width 1 spreads over the other's width. At most one is a number.
    *(
        Operation(op, _AB, shapes.arithmetic, role="operator")
        for op in ("add", "sub", "mul", "div")
    ),
    Operation("neg", _X, role="operator"),
    *(
        Operation(op, _AB, shapes.comparison, role="operator", compares=True, passes_gradient=False)
        for op in COMPARISONS.values()
    ),
    Operation("where", ("c", "a", "b"), shapes.arithmetic, has_condition=True),
    # On ids, `last` and the drops fold into an `ids` node, so these nodes are always of vectors.
    Operation("sum", _X, shapes.pool, pooling="sum"),
    Operation("mean", _X, shapes.pool, pooling="mean"),
    Operation("max", _X, shapes.pool),
    Operation("length", ("list",), shapes.length, reads_lengths=True),
    Operation("last", _X, shapes.last),
    Operation("drop_first", _X, shapes.drop(1, 0), mixes_tokens=True),
    Operation("drop_last", _X, shapes.drop(0, 1)),
    # These become `ids` nodes too, which keep their operands as arguments. See `Nodes._derived`.
    Operation(
        "bucketize",
        ("input",),
        shapes.bucketize,
        (Option("bounds", list_of(_EXACT_NUMBER, 1, limits.LIST_LENGTH)),),
        id_count=lambda options: len(cast(tuple[float, ...], options["bounds"])) + 1,
    ),
    Operation(
        "hash_cross",
        _AB,
        shapes.hash_cross,
        (Option("n", whole(1, limits.ROWS)),),
        variadic=True,
        id_count=lambda options: cast(int, options["n"]),
    ),
    Operation("concat", ("a",), shapes.concat, variadic=True, copies=True),
    Operation("slice", _X, shapes.columns, (Option("start", _COLUMN), Option("stop", _COLUMN))),
    Operation("dot", _AB, shapes.one_of_equals),
    Operation("dot_interaction", _AB, shapes.pairs, variadic=True),
    Operation("fm", _AB, shapes.one_of_equals, variadic=True),
    *(Operation(op, _X) for op in ("relu", "sigmoid", "tanh", "gelu", "silu", "log1p")),
    *(Operation(op, _X) for op in ("exp", "log", "sqrt", "abs", "softplus", "normalize")),
    Operation("stop_gradient", _X, passes_gradient=False),
    Operation(
        "clamp", _X, shapes.clamp, (Option("min", _BOUND, None), Option("max", _BOUND, None))
    ),
    Operation(
        "softmax",
        _X,
        shapes.softmax,
        (Option("over", choice("width", "tokens"), "width"),),
        mixes_tokens=True,
    ),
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
            optional=("times", "candidates", "now"),
            mixes_tokens=True,
            has_positions=True,
            has_parameters=True,
            is_random=True,
        )
        for op in ("transformer", "hstu", "fuxi")
    ),
    # A block that is given candidates has options["candidates"], and its value is the history's
    # keys and values. This node then ranks the candidates against those, perhaps at a time.
    Operation(
        "rank",
        ("candidates", "block"),
        sequence_shapes.rank,
        role="implicit",
        optional=("now",),
        broadcasts=False,
        mixes_tokens=True,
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
        mixes_tokens=True,
        has_parameters=True,
    ),
    # A loss has one value for each sample or token; where it is wider, that is its mean.
    _loss(
        "bce", ("logits", "target"), shapes.against_target, target="probability", fills_target=True
    ),
    _loss("mse", ("prediction", "target"), shapes.against_target, fills_target=True),
    _loss("cross_entropy", ("logits", "target"), shapes.cross_entropy, target="class"),
    _loss("average", _X, shapes.average),
    _loss(
        "in_batch_softmax",
        ("u", "v"),
        shapes.in_batch_softmax,
        options=(_GROUP, _TEMPERATURE, _WEIGHT),
        keywords=(Keyword("ids", "id"), Keyword("log_q"), *_PER_TERM),
        mixes_samples=True,
    ),
    # Their nodes have options["table"], and the targets' rows after the targets.
    Operation(
        "sampled_softmax",
        ("state", "table", "targets"),
        sequence_shapes.sampled_softmax,
        (
            Option("negatives", _WIDTH, 128),
            _TEMPERATURE,
            _WEIGHT,
            Option("per", choice("step", "sample", "token"), "step"),
            Option("pool", or_unset(_WIDTH, "auto"), None),
            Option("dtype", choice("fp32", "fp16"), "fp32"),
            Option("group", or_unset(_GROUP.kind, "none"), None),
            Option("share", choice("targets", "logits"), None),
        ),
        "loss",
        keywords=_PER_TERM,
        scores_table=True,
        is_random=True,
        mixes_samples=True,
    ),
    *(
        _metric(
            op,
            ("query", "table", "target"),
            sequence_shapes.ranking,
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
        shapes.against_target,
        written="mse",
        fills_target=True,
        best="min",
    ),
    _metric("average_metric", _X, shapes.average, written="average"),
    # Its node has options["table"], and that table's "dim" and "rows".
    Operation(
        "top_k",
        ("query", "table"),
        sequence_shapes.top_k,
        (Option("k", _WIDTH),),
        "output",
        optional=("exclude",),
        broadcasts=False,
        scores_table=True,
    ),
)

OPERATIONS = {operation.name: operation for operation in _ALL}
