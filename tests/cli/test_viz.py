import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nestc_runtime.data import generated
from nestc_runtime.plan.timeline.chrome import read_trace, trace_text
from tests.support import drawings

ROOT = drawings.EXAMPLES.parent
COSTS = '--costs {"retrieve":30,"rows":8,"dense":40,"gradients":8}'
WRONG = drawings.EXAMPLES / "plans" / "late_writeback.plan"


@pytest.fixture
def trace():
    Path("trace.json").write_text(trace_text(drawings.two_ranks()))
    return "trace.json"


def test_the_figures_are_those_of_simulate(nestc):
    for times in (COSTS, "--workers 4"):
        options = f"tiny.nest {times} --json --set"
        drawn = nestc(f"viz {options} micro_batches=4").json
        assert drawn["step_ms"] == nestc(f"simulate {options} micro_batches=4").json["step_ms"]
        plain = nestc(f"simulate {options} lookahead=0 --set micro_batches=1").json
        assert drawn["unpipelined"]["step_ms"] == plain["step_ms"]
        assert drawn["proved"] and "nested" in drawn["drawing"]


def test_the_ending_chooses_the_format(nestc):
    for name in ("new/a.html", "a.SVG", "a.json"):
        assert nestc(f"viz tiny.nest -o {name} --json").json["output"] == name
    assert Path("new/a.html").read_text().startswith("<!doctype html>")
    assert ElementTree.parse("a.SVG").getroot().tag.endswith("svg")
    assert not read_trace("a.json").measured


def test_an_unpipelined_schedule_is_drawn_once(nestc):
    result = nestc("viz tiny.nest --set lookahead=0 --set micro_batches=1")
    assert result.out.count("a step") == 1 and "default machines" in result.err


@pytest.mark.parametrize(
    "subject", [WRONG, f"tiny.nest --plan {WRONG}"], ids=["alone", "as --plan"]
)
def test_a_refuted_plan_is_drawn_with_what_prove_says(nestc, subject):
    result = nestc(f"viz {subject} -o wrong.html --json")
    assert (result.status, result.json["proved"]) == (0, False)
    assert result.json["counterexample"] == nestc(f"prove {WRONG} --json").json["counterexample"]
    assert "can read a stale row" in Path("wrong.html").read_text()


def test_a_model_too_large_for_the_default_machines_is_drawn_from_made_up_costs(nestc, program):
    program.write_text(program.read_text().replace("rows = 20", "rows = 1_000_000_000_000"))
    result = nestc("viz tiny.nest")
    assert "made-up costs" in result.out and "does not fit" in result.err
    Path("few.toml").write_text("workers = 2")
    assert nestc("viz tiny.nest --cluster few.toml").status == 1


def test_a_trace_shows_every_rank_from_the_step_asked_for(nestc, trace):
    out = nestc(f"viz {trace} --from 7 --steps 1").out
    assert re.findall(r"^rank (\d)", out, re.MULTILINE) == ["0", "1"]
    assert set(re.findall(r"dense\.\d\[(\d+)\]", out)) == {"7"}
    assert "waiting for ranks" in out


def test_train_draws_its_trace(nestc_here, monkeypatch):
    monkeypatch.setattr(generated, "TRAINING_STEPS", 6)
    assert "a traced step takes" in nestc_here("train tiny.nest --trace runs/t.html").out
    page = Path("runs/t.html").read_text()
    assert all(words in page for words in ("measured on 1 rank", "on the CPU", 'id="sharding"'))
    assert [file.name for file in Path("runs").iterdir()] == ["t.html"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("tiny.nest -o a.png", 2, ".html, .svg or .json"),
        ("tiny.nest -o .", 1, "it is a folder"),
        ("tiny.nest --from 3", 2, "'--from'"),
        ("tiny.nest --steps 0", 2, "'--steps'"),
        (f"tiny.nest {COSTS} --cluster c.toml", 2, "cannot go with --costs"),
        ('tiny.nest --costs {"dence":1}', 1, "did you mean `dense`"),
        ("none.nest", 1, "none.nest"),
        (f"{WRONG} --set lookahead=2", 2, "cannot go with a .plan file"),
        ("trace.json -o trace.json", 1, "this command reads it"),
        ("trace.json --from 10", 1, "holds steps 0 to 9"),
        ("trace.json --workers 2", 2, "cannot go with a trace"),
    ],
)
def test_wrong_options(nestc, trace, options, status, message):
    result = nestc(f"viz {options}")
    assert result.status == status and message in result.err


@pytest.mark.parametrize("change", [{"ts": float("nan")}, {"dur": -1}, {"ts": 10**400}])
def test_a_damaged_trace_is_refused(nestc, trace, change):
    whole = json.loads(Path(trace).read_text())
    next(event for event in whole["traceEvents"] if event["ph"] == "X").update(change)
    Path(trace).write_text(json.dumps(whole))
    assert "not a trace that nestc wrote" in nestc(f"viz {trace}").err


@pytest.mark.slow
def test_drawing_needs_neither_torch_nor_unicode():
    code = (
        "import sys; from nestc.cli.app import run;"
        "statuses = [run(f'viz tiny.nest {o}'.split()) for o in ('', '-o a.html')];"
        "print(statuses, sorted({'torch', 'numba', 'pyarrow'} & set(sys.modules)))"
    )
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, env=plain).stdout
    assert out.splitlines()[-1] == b"[0, 0] []"
    assert b"dense.0" in out and not set(out) & set(b"?\\\x1b")


def test_a_terminal_gets_colour_and_the_same_characters(nestc, monkeypatch):
    plain = nestc("viz tiny.nest").out
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    coloured = nestc("viz tiny.nest").out
    assert coloured != plain == re.sub(r"\x1b\[[\d;]*m", "", coloured)


@pytest.mark.parametrize("picture", ["schedule.svg", "counterexample.svg"])
def test_the_manuals_pictures_are_what_its_commands_draw(nestc, golden, picture):
    manual = (ROOT / "docs" / "drawings.md").read_text("utf-8").replace("\\\n", " ")
    (command,) = re.findall(rf"^nestc (viz .* -o docs/{picture})$", manual, re.MULTILINE)
    Path("examples").symlink_to(drawings.EXAMPLES)
    assert nestc(command).status == 0
    golden(ROOT / "docs" / picture, Path("docs", picture).read_text("utf-8"))
