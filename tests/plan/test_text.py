"""`.plan` text prints and parses back, however it was saved; any other text gets a diagnostic."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_runtime.errors import PlanError
from nestc_runtime.plan import (
    PlanSyntaxError,
    format_plan,
    parse_plan,
    parser,
    plan_digest,
    read_plan,
)
from tests.support.plans import FORMS, golden_plan, refutation

TEXT = format_plan(golden_plan("ahead2_micro2"))
PIECES = re.findall(r"\w+|\s+|.", TEXT)
PRELUDE = "micro_batches 2\nupdate[t] on sparse\n"

MISTAKES = [
    *("retreive[t] on store", "42", "plan", "plan a b", "plan café", "format 3", "cluster ids"),
    *("micro_batches 3", "staleness -1", "staleness 65", "slots cach 2", "slots table 2"),
    *("slots cache 0", "slots cache " + "9" * 30, "update[t] on other", "dense[t] on compute"),
    *("dense.2[t] on compute", "sync.0[t] on sparse", "step.0[t] on compute", "step on compute"),
    *("step[t+65] on compute", "step[0] on compute", "step[t]", "step[t] on", "yield[t] on comm"),
    *("step[t] on compute unless in t-1", "retrieve[t+1] on store unless t"),
    *("retrieve[t+1] on store unless in t+1", "retrieve[t+1] on store unless in t,"),
    *("wait update[t]", "wait update[t] for step[t]", "wait updat[t] for update[t-1]"),
    "step[t] on \x1b[2J",
]


def diagnostic(text):
    with pytest.raises(PlanSyntaxError) as refusal:
        parse_plan(text, "demo.plan")
    return str(refusal.value)


@pytest.mark.parametrize("form", FORMS)
def test_round_trip(form):
    plan = golden_plan(form)
    assert parse_plan(format_plan(plan)) == plan


def test_golden_diagnostics(golden):
    golden("plans/syntax.txt", "".join(f"{diagnostic(PRELUDE + x)}\n\n" for x in MISTAKES))


def test_waits_and_settings_may_stand_anywhere():
    lines = TEXT.splitlines()
    operations = [line for line in lines if " on " in line]
    others = [line for line in lines if " on " not in line]
    assert parse_plan("\n".join(operations + others)) == parse_plan(TEXT)


def test_a_wait_may_name_any_pair_of_batches_at_the_same_distance():
    text = "index[t+2] on a\nstep[t] on b\nwait index[{}] for step[{}]"
    plans = [parse_plan(text.format(*pair)) for pair in [("t+2", "t-1"), ("t", "t-3")]]
    assert plans[0] == plans[1]
    assert plans[0].waits[0].distance == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(tmp_path, encoding, ending):
    text = f"# café …\n{TEXT}".replace("  ", "\t").replace("\n", f" {ending}")
    path = tmp_path / "saved.plan"
    path.write_bytes(text.encode(encoding))
    assert read_plan(path) == parse_plan(TEXT)


@pytest.mark.parametrize("mark", ["\f", "\x85", "\u2028"])
def test_a_comment_runs_to_the_end_of_its_line(mark):
    text = f"# {mark} staleness 3\n{TEXT}"
    assert parse_plan(text) == parse_plan(TEXT)
    assert plan_digest(text) == plan_digest(TEXT)


def test_the_digest_ignores_comments_and_spacing_and_nothing_else():
    assert plan_digest(TEXT.replace(" on ", "\t on  ").replace("\n", " # é\r\n")) == plan_digest(
        TEXT
    )
    lines = TEXT.splitlines()
    kept = [n for n, line in enumerate(lines) if line and not line.startswith("#")]
    shortened = ("\n".join(lines[:n] + lines[n + 1 :]) for n in kept)
    assert len(set(map(plan_digest, (TEXT, *shortened)))) == len(kept) + 1


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (parser.MAX_CHARACTERS + 1), "characters"),
        ("".join(f"sync.{n // 40 + 1}{chr(39) * (n % 40)}[t] on a\n" for n in range(2500)), "oper"),
        ("".join(f"sync.{n}[t] on s{n}\n" for n in range(1, 60)), "streams"),
        ("step[t] on a\n" + "wait step[t] for step[t-1]\n" * (parser.MAX_WAITS + 1), "waits"),
    ],
    ids=["characters", "operations", "streams", "waits"],
)
def test_limits(text, limit):
    assert re.search(rf"a plan holds at most [\d,]+ {limit}", diagnostic(text))


def test_a_long_line_gets_a_short_message():
    assert len(diagnostic("step" + "'" * 100_000 + "[t] on " + "x" * 100_000 + " !")) < 1000
    assert len(diagnostic("wait step" + "'" * 100_000 + "[t] for step[t]")) < 1000


def test_a_missing_or_binary_file(tmp_path):
    with pytest.raises(PlanError, match="cannot read"):
        read_plan(tmp_path / "absent.plan")
    (tmp_path / "binary.plan").write_bytes(bytes(range(256)))
    with pytest.raises(PlanSyntaxError, match=r"binary\.plan:1:1"):
        read_plan(tmp_path / "binary.plan")


EDITS = st.tuples(st.integers(0, len(PIECES) - 1), st.sampled_from(["", *PIECES]) | st.text())


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_an_edited_plan_gets_a_diagnostic_or_a_verdict(edits):
    changed = dict(edits)
    text = "".join(changed.get(n, piece) for n, piece in enumerate(PIECES))
    try:
        plan = parse_plan(text, "fuzz.plan")
    except PlanSyntaxError as error:
        assert re.match(r".+\n +--> fuzz\.plan:\d+:\d+\n.+\n +\| +\^", str(error))
        return
    assert all(name.isascii() and name.isidentifier() for name in (plan.name, *plan.streams))
    assert parse_plan(format_plan(plan)) == plan
    if counterexample := refutation(plan):
        assert re.fullmatch(r"error: .+\n(  .+\n)*help: .+", str(counterexample))
