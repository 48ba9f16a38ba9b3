"""Whatever the text, the result is a sound program or a diagnostic."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_dsl import ProgramError, parse
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.settings import BLOCKS
from tests.support.nest_text import PRELUDE

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)
CRITEO = (Path(__file__).parents[2] / "examples" / "criteo.nest").read_text(encoding="utf-8")
PIECES = re.findall(r"\w+|\.\.|\s+|.", CRITEO)
LEAVES = [
    *("user", "history", "tags", "label", "counts", "items", "items[user]", "items[history]"),
    *("0", "2", "0.5", "1e38", "2 ** 62", "[2, 3]", "[]", "'a:B'", "true", "none", "x{1..2}"),
]
FUNCTIONS = [*OPERATIONS, "adam", "sgd", "cosine", "uniform", "ids", "floats"]
KEYWORDS = ["", "", "", "", "out = ", "group = ", "weight = ", "lr = ", "per = "]
PLACES = [
    *("graph { y = % }", "graph { y{1..2} = % }", "loss %", "metric m = %", "output o = %"),
    *("const N = %", "input z : %", "input z{1..%} : id", "table t (9, 2, init = %)"),
]


def compound(inner):
    arguments = st.lists(st.tuples(st.sampled_from(KEYWORDS), inner).map("".join), max_size=3)
    signs = st.sampled_from(["+", "-", "*", "/", "//", "**"])
    return st.one_of(
        st.builds("{}({})".format, st.sampled_from(FUNCTIONS), arguments.map(", ".join)),
        st.builds("({} {} {})".format, inner, signs, inner),
        st.builds("-{}".format, inner),
        st.builds("items[{}]".format, inner),
    )


EXPRESSIONS = st.recursive(st.sampled_from(LEAVES), compound, max_leaves=6)
EDITS = st.tuples(st.integers(0, len(PIECES) - 1), st.sampled_from(["", *PIECES]) | st.text())


def compiles_or_explains(text, overrides=None):
    try:
        program = parse(text, "fuzz.nest", overrides)
    except ProgramError as error:
        assert re.match(r"error: .+\n +--> (fuzz\.nest|--set):\d+:\d+\n.+\n +\| +\^", str(error))
    else:
        assert all(node.op in OPERATIONS for node in program.nodes)
        names = [program.name, *program.values, *(x.name for x in program.inputs + program.tables)]
        assert all(name.isascii() and name.isidentifier() for name in names)


@pytest.mark.slow
@QUICK
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_an_edited_program(edits):
    changed = dict(edits)
    compiles_or_explains("".join(changed.get(n, piece) for n, piece in enumerate(PIECES)))


@QUICK
@given(st.sampled_from(PLACES), EXPRESSIONS)
def test_any_expression_in_any_place(place, expression):
    compiles_or_explains(PRELUDE + "input x{1..2} : float\n" + place.replace("%", expression))


@QUICK
@given(st.sampled_from(BLOCKS["train"] + BLOCKS["schedule"]) | st.text(), EXPRESSIONS | st.text())
def test_any_override(key, value):
    compiles_or_explains(PRELUDE, {key: value})
