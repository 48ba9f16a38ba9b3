"""A small program whose keys a test can place at will, and the golden plans made for it."""

import functools
from dataclasses import replace

from nestc.compiler import plan_for
from nestc.prover import Refuted, prove
from nestc_dsl import parse
from nestc_runtime.plan import format_plan, parse_plan

ROWS, DIM = 2048, 4
INPUTS = ("own", "common", "other")
SPARSE_LR, SPARSE_EPS, DENSE_LR, MOMENTUM = 0.3, 0.01, 0.1, 0.5

FORMS = {
    "serial": {"lookahead": 0, "micro_batches": 1},
    "window": {"lookahead": 0, "micro_batches": 3},
    "ahead1": {"lookahead": 1, "micro_batches": 1},
    "ahead1_micro4": {"lookahead": 1, "micro_batches": 4},
    "ahead2_micro2": {"lookahead": 2, "micro_batches": 2},
    "ahead4_micro2": {"lookahead": 4, "micro_batches": 2},
    "ahead1_micro2_clip": {"lookahead": 1, "micro_batches": 2, "clip_norm": 0.2},
    "stale1": {"lookahead": 0, "micro_batches": 1, "staleness": 1},
    "ahead1_micro2_stale2": {"lookahead": 1, "micro_batches": 2, "staleness": 2},
    "resident": {"lookahead": 1, "micro_batches": 2, "a.store": "device", "b.store": "device"},
    "both": {"lookahead": 2, "micro_batches": 1, "b.store": "device"},
    "early": {"lookahead": 2, "micro_batches": 2, "early_rows": "true"},
    "early_both": {"lookahead": 1, "micro_batches": 1, "early_rows": "true", "b.store": "device"},
    "groups_clip": {"lookahead": 1, "micro_batches": 2, "groups": 2, "clip_norm": 0.2},
    "balanced": {"lookahead": 1, "micro_batches": 2, "balance": "tokens"},
    "both_stale1": {"lookahead": 1, "micro_batches": 2, "staleness": 1, "b.store": "device"},
}
"""Each golden plan's settings. A table's options are named like `b.store`."""
_DEFAULT_STORE = {"a.store": "auto", "b.store": "auto"}
STUDIED = FORMS | {
    "default": {"lookahead": 1, "micro_batches": 1, **_DEFAULT_STORE},
    "default_stale1": {"lookahead": 1, "micro_batches": 2, "staleness": 1, **_DEFAULT_STORE},
    "evict2": {"lookahead": 3, "micro_batches": 1, "a.evict_after": 2},
    "evict2_stale1": {"lookahead": 2, "micro_batches": 1, "staleness": 1, "a.evict_after": 2},
    "evict3_stale2": {"lookahead": 0, "micro_batches": 2, "staleness": 2, "a.evict_after": 3},
}
"""The mutant study's settings. A table with `evict_after` is dynamic."""

# What the compiler would otherwise choose for itself.
PINNED = {
    "store": "memory",
    "cluster": "none",
    "shard": "rows",
    "send": "rows",
    "early_rows": "false",
    "groups": 1,
}


def probe_text(**settings):
    def options(owner):
        own = {
            k.rpartition(".")[2]: v for k, v in (PINNED | settings).items() if _owner(k) == owner
        }
        return "".join(f", {key} = {value}" for key, value in own.items())

    inputs = "\n".join(f"input {name} : id" for name in INPUTS)
    lookups = ", ".join(f"{table}[{name}]" for table in "ab" for name in INPUTS)
    rows = "dynamic" if "a.evict_after" in settings else ROWS
    return f"""\
pipeline probe
{inputs}
input label : float
table a (rows = {rows}, dim = {DIM}, init = normal(std = 0.5){options("a")})
table b (rows = {ROWS}, dim = {DIM}, init = normal(std = 0.5){options("b")})
graph {{ guess = linear(tanh(concat({lookups})), 1) }}
loss mse(guess, label)
train {{
  sparse = adagrad(lr = {SPARSE_LR}, eps = {SPARSE_EPS})
  dense = sgd(lr = {DENSE_LR}, momentum = {MOMENTUM}){options("train")}
}}
schedule {{ {options("schedule").removeprefix(", ")} }}
"""


def _owner(setting):
    return setting.rpartition(".")[0] or ("train" if setting == "clip_norm" else "schedule")


@functools.cache
def golden_plan(form):
    """As read from its text, so that every operation and wait has a line."""
    return reread(plan_for(parse(probe_text(**STUDIED[form]))))


def reread(plan):
    return parse_plan(format_plan(plan))


def edited(plan, *replacements):
    """The plan with each `(old, new)` replaced in its text."""
    text = format_plan(plan)
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return parse_plan(text)


def without_wait(plan, wait):
    return replace(plan, waits=tuple(other for other in plan.waits if other is not wait))


def evicts(form):
    return "a.evict_after" in STUDIED[form]


def refutation(plan, evicts=False):
    """The plan's counterexample, or None if it is proved."""
    try:
        prove(plan, evicts)
    except Refuted as refuted:
        return refuted.counterexample
    return None
