"""Which prefixes the compiler lets a server cache."""

import pytest

from nestc_codegen.lower import lower
from nestc_codegen.prefixes import analyse
from nestc_dsl import ProgramError, parse
from tests.support.dense_graphs import Model

PROGRAM = """\
pipeline demo
input history : ids(max = 8); input times : ids(max = 8); input tags : ids(max = 4)
input candidates : ids(max = 3); input user : id; input now : id; input age : float
table items (rows = 9, dim = 4)
graph {{
  events = items[history]
  tokens = {tokens}
  state  = hstu(tokens, {options})
}}
loss mse(state, 0)
output out = state
"""
RANKED = "candidates = items[candidates]"
TIMED = f"{RANKED}, times = times, now = now"


def program(tokens="events", options=RANKED):
    return parse(PROGRAM.format(tokens=tokens, options=options))


@pytest.mark.parametrize(
    ("tokens", "options", "lists", "whole"),
    [
        ("events", RANKED, ["history"], []),
        ("mlp(dropout(softmax(events)), [8, 4])", TIMED, ["history", "times"], []),
        ("drop_last(events) * age", RANKED, ["history"], ["age"]),
        ("events + mean(items[tags])", RANKED, ["history"], ["tags"]),
        ("events + items[user]", f"{RANKED} + items[user] + mean(events)", ["history"], ["user"]),
        ("events", f"{RANKED}, times = times, now = last(times)", ["history", "times"], []),
    ],
)
def test_a_prefix_depends_only_on_what_reaches_the_history(tokens, options, lists, whole):
    spec = lower(program(tokens, options))
    (prefix,) = spec.prefixes
    assert list(prefix.lists) == lists
    assert list(spec.passes[prefix.extend].inputs) == lists + whole


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        ("events + sum(items[candidates])", RANKED, "`candidates` belongs to the ranking request"),
        ("events + items[candidates]", RANKED, "`candidates` belongs to the ranking request"),
        ("events + items[now]", TIMED, "`now` belongs to the ranking request"),
        ("events + mean(events)", RANKED, "a summary of `history` is repeated"),
        ("events * items[last(history)]", RANKED, "a summary of `history` is repeated"),
        ("events + items[last(times)]", TIMED, "a summary of `times` is repeated"),
        ("items[drop_first(history)]", RANKED, "`drop_first` makes"),
        ("drop_first(events)", RANKED, "`drop_first` may make"),
        ('module("m:M", events, out = 4, per = token)', RANKED, "`module` may make"),
        ("softmax(events, over = tokens)", RANKED, "`softmax` may make"),
        ("transformer(events)", RANKED, "`transformer` may make"),
    ],
)
def test_what_defeats_the_cache_is_shown_with_its_line(tokens, options, cause):
    checked = program(tokens, options)
    (found,) = analyse(checked)
    assert cause in found.obstacle.cause
    assert found.obstacle.span.line == 7
    assert lower(checked).passes.keys() == {"train", "evaluate", "predict"}


def test_ranking_reads_the_history_only_if_something_else_needs_it():
    assert lower(program(options=TIMED)).passes["rank"].inputs == ("candidates", "now")
    pooled = lower(program(options=f"{RANKED} + mean(events)")).passes["rank"]
    assert pooled.inputs == ("history", "candidates")


def test_a_program_may_use_the_names_of_the_generated_passes():
    text = PROGRAM.format(tokens="linear(events, 4)", options=RANKED)
    for old, new in [("tokens", "extend"), ("state", "rank"), ("events", "past"), ("age", "pasts")]:
        text = text.replace(old, new)
    dense = Model(text).dense
    assert set(dense.layer_names.values()) == {"extend", "rank"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("candidates = items[user]", "needs a list of candidates"),
        ("candidates = candidates", "needs"),
        ("candidates = concat(events, events)", "candidates of width 8"),
        (f"{RANKED}, times = times", "its candidates need a time too"),
        (f"{RANKED}, now = now", "needs both `candidates` and `times`"),
        ("times = times, now = now", "needs both `candidates` and `times`"),
        (f"{RANKED}, times = times, now = age", "needs one timestamp a sample"),
        (f"{RANKED}, times = times, now = times", "needs one timestamp a sample"),
    ],
)
def test_wrong_candidates_are_refused(options, cause):
    with pytest.raises(ProgramError, match=cause):
        program(options=options)
