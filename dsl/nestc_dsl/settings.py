"""What a program may say outside its graph: inputs, tables, optimizers, training and schedule."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from nestc_dsl import limits
from nestc_dsl.options import (
    BELOW_ONE,
    BOOLEAN,
    FRACTION,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    Kind,
    Option,
    choice,
    list_of,
    one_of,
    or_unset,
    whole,
)
from nestc_dsl.program import Options


@dataclass(frozen=True)
class Signature:
    """The options of a call, and a rule over several of them that names what is wrong."""

    options: tuple[Option, ...]
    conflict: Callable[[Options], str | None] = lambda _: None


@dataclass(frozen=True)
class Family:
    """Calls that may stand in one place, such as the sparse optimizers."""

    noun: str
    members: Mapping[str, Signature]
    refused: Mapping[str, str] = field(default_factory=dict)  # known names, each with its help


def _rate(default: float) -> Option:
    return Option("lr", NON_NEGATIVE, default)


def _nesterov(options: Options) -> str | None:
    if options["nesterov"] and (not options["momentum"] or options["dampening"]):
        return "`nesterov` needs a `momentum` above 0, and no `dampening`"
    return None


def _below(low: str, high: str) -> Callable[[Options], str | None]:
    def conflict(options: Options) -> str | None:
        ordered = cast(float, options[low]) < cast(float, options[high])
        return None if ordered else f"`{low}` must be less than `{high}`"

    return conflict


def _unescaped(text: object) -> str:
    r"""Strings have no escapes, but a separator is often a control character: `\t`, `\x1d`."""
    escape = r"\\(t|n|x[0-9a-fA-F]{2}|u00[0-9a-fA-F]{2}|[0-3][0-7]{2})"
    return re.sub(escape, lambda found: found[0].encode().decode("unicode_escape"), str(text))


def _stride(options: Options) -> str | None:
    if options["stride"] and cast(int, options["stride"]) > cast(int, options["max"] or 0):
        return "`stride` needs a `max` that is at least as large"
    return None


def _floats(options: Options) -> str | None:
    if bool(options["n"]) == bool(options["max"]):
        return "`floats` needs either `n`, for so many a sample, or `max`, for a list"
    return _stride(options)


_SIZE = whole(1, limits.WIDTH)
_TEXT = Kind("a string in quotes", lambda value: isinstance(value, str) and bool(value))
_ANY_ID = whole(-limits.INTEGER, limits.INTEGER)
_MISSING_FLOAT = Option("missing", NUMBER, None)
_ID_OPTIONS = (Option("missing", _ANY_ID, None), Option("hash", whole(1, limits.ROWS), None))
_COLUMN = Option("column", one_of(_TEXT, whole(1, limits.COLUMNS)), None)
_SEPARATOR = Option("separator", replace(_TEXT, convert=_unescaped), None)
_STRIDE = Option("stride", _SIZE, None)
INPUT_TYPES = Family(
    "input type",
    {
        "id": Signature((*_ID_OPTIONS, _COLUMN)),
        "ids": Signature(
            (
                Option("max", _SIZE, help="`ids(max = 50)` keeps each list's last 50"),
                *_ID_OPTIONS,
                _COLUMN,
                _SEPARATOR,
                Option("padding", _ANY_ID, None),
                _STRIDE,
            ),
            _stride,
        ),
        "float": Signature(
            (
                _MISSING_FLOAT,
                _COLUMN,
                Option("positive", list_of(_TEXT, 1, limits.LIST_LENGTH), None),
            )
        ),
        "floats": Signature(
            (
                Option("n", _SIZE, None),
                _MISSING_FLOAT,
                _COLUMN,
                _SEPARATOR,
                Option("max", _SIZE, None),
                _STRIDE,
            ),
            _floats,
        ),
    },
)

INITS = Family(
    "initializer",
    {
        "normal": Signature((Option("mean", NUMBER, 0.0), Option("std", NON_NEGATIVE, 0.01))),
        "uniform": Signature(
            (Option("low", NUMBER), Option("high", NUMBER)), _below("low", "high")
        ),
        "constant": Signature((Option("value", NUMBER),)),
        "zeros": Signature(()),
        "file": Signature((Option("path", _TEXT), Option("tensor", _TEXT, None))),
    },
)

_BETAS = Option("betas", list_of(BELOW_ONE, 2, 2), (0.9, 0.999))
_ACCUMULATOR = Option("initial_accumulator_value", NON_NEGATIVE, 0.0)
_MOVES_ROWS = (
    "it would move rows that the batch does not use, and a sparse optimizer changes only those "
    "that it does"
)
_L2 = Option("l2", NON_NEGATIVE, 0.0, quiet=True)
_STILL = (
    Option("momentum", NON_NEGATIVE, 0.0, _MOVES_ROWS, fixed=True),
    Option("weight_decay", NON_NEGATIVE, 0.0, f"{_MOVES_ROWS}; use `l2`", fixed=True),
)
_SPARSE = (_L2, *_STILL)
_FTRL = (
    Option("lr", POSITIVE),
    Option("l1", NON_NEGATIVE, 0.0),
    _L2,
    Option("beta", NON_NEGATIVE, 1.0),
)
SPARSE_OPTIMIZERS = Family(
    "sparse optimizer",
    {
        "sgd": Signature((_rate(1e-3), *_SPARSE)),
        "adagrad": Signature((_rate(1e-2), Option("eps", POSITIVE, 1e-10), _ACCUMULATOR, *_SPARSE)),
        "adam": Signature((_rate(1e-3), _BETAS, Option("eps", POSITIVE, 1e-8), *_SPARSE)),
        "rowwise_adagrad": Signature((_rate(1e-2), Option("eps", POSITIVE, 1e-8), *_SPARSE)),
        "ftrl": Signature((*_FTRL, *_STILL)),
    },
    refused={"adamw": f"{_MOVES_ROWS}; use `adam`"},
)


def _zero(name: str) -> Option:
    return Option(name, NON_NEGATIVE, 0.0)


def _dense_adam(weight_decay: float) -> Signature:
    decay = Option("weight_decay", NON_NEGATIVE, weight_decay)
    eps = Option("eps", NON_NEGATIVE, 1e-8)
    return Signature((_rate(1e-3), _BETAS, eps, decay, Option("amsgrad", BOOLEAN, False)))


DENSE_OPTIMIZERS = Family(
    "dense optimizer",
    {
        "sgd": Signature(
            (
                _rate(1e-3),
                _zero("momentum"),
                Option("dampening", FRACTION, 0.0),
                _zero("weight_decay"),
                Option("nesterov", BOOLEAN, False),
            ),
            _nesterov,
        ),
        "adagrad": Signature(
            (
                _rate(1e-2),
                _zero("lr_decay"),
                _zero("weight_decay"),
                _ACCUMULATOR,
                Option("eps", NON_NEGATIVE, 1e-10),
            )
        ),
        "adam": _dense_adam(0.0),
        "adamw": _dense_adam(1e-2),
    },
    refused=dict.fromkeys(("rowwise_adagrad", "ftrl"), "it is for tables; use `adagrad`"),
)

_STEPS = Option("steps", whole(1, limits.INTEGER))
_DECAY = Signature(
    (_STEPS, Option("warmup", whole(0, limits.INTEGER), 0), Option("floor", FRACTION, 0.0)),
    _below("warmup", "steps"),
)
LR_SCHEDULES = Family(
    "learning-rate schedule",
    {"warmup": Signature((_STEPS,)), "linear": _DECAY, "cosine": _DECAY, "none": Signature(())},
)

_PLACEMENT = (
    Option("store", choice("auto", "memory", "device", "disk"), "auto"),
    Option("shard", or_unset(choice("rows", "table", "replicated"), "auto"), None),
    Option("send", or_unset(choice("rows", "sums"), "auto"), None),
)
TABLE = (
    Option("rows", or_unset(whole(1, limits.ROWS), "dynamic")),
    Option("dim", _SIZE),
    Option("frozen", BOOLEAN, False),
    Option("evict_after", or_unset(whole(1, limits.INTEGER), "none"), None),
    Option("admit_after", whole(1, limits.ADMIT_AFTER), 1),
    Option("dtype", choice("fp32", "fp16", "bf16"), "fp32"),
    Option("rounding", choice("nearest", "stochastic"), "nearest"),
    *_PLACEMENT,
)
TABLE_POSITIONS = ("rows", "dim", "init", "optimizer")
DEFAULT_INIT = "normal"

TRAIN = (
    Option("batch", whole(1, limits.BATCH), 1024),
    Option("clip_norm", or_unset(POSITIVE, "none"), None),
    Option("autocast", BOOLEAN, False),
    Option("tf32", BOOLEAN, False),
    Option("compile", BOOLEAN, False),
)
TRAIN_CALLS = {
    "sparse": (SPARSE_OPTIMIZERS, "rowwise_adagrad"),
    "dense": (DENSE_OPTIMIZERS, "adam"),
    "lr_schedule": (LR_SCHEDULES, "none"),
}

SCHEDULE = (
    Option("lookahead", or_unset(whole(0, limits.LOOKAHEAD), "auto"), None),
    Option("micro_batches", or_unset(whole(1, limits.MICRO_BATCHES), "auto"), None),
    Option("cluster", or_unset(choice("keys", "none"), "auto"), None),
    Option("fuse", or_unset(BOOLEAN, "auto"), None),
    Option("merge_repeats", BOOLEAN, True),
    Option("staleness", whole(0, limits.STALENESS), 0),
    Option("early_rows", or_unset(BOOLEAN, "auto"), None),
    Option("balance", choice("none", "tokens"), "none"),
    Option("groups", whole(1, limits.INTEGER), 1),
    *_PLACEMENT,
)

BLOCKS = {
    "train": (*(option.name for option in TRAIN), *TRAIN_CALLS),
    "schedule": tuple(option.name for option in SCHEDULE),
}
