"""Evaluation during training, the best checkpoint, early stopping, and warm starts."""

import shutil
from pathlib import Path

import pytest

from tests.support.runs import TRAIN, checksums, saved, write_day

RUN = f"{TRAIN} --data day.csv --checkpoint run"
BEST = "--eval-every 2 --keep-best loss"


@pytest.fixture(autouse=True)
def days(program):
    """Training makes the log loss fall on same.csv, and rise on opposite.csv."""
    program.write_text(program.read_text() + "metric loss = logloss(logit, click)\n")
    write_day("day.csv", 80)
    write_day("same.csv", 20, 1)
    write_day("opposite.csv", 20, 1, flipped=True)


@pytest.mark.slow
def test_evaluating_changes_no_weight_and_the_best_is_kept_beyond_keep(nestc_here):
    report = nestc_here(f"{RUN} --eval opposite.csv {BEST} --save-every 4 --keep 1").json
    history, best = report["history"], report["best"]
    assert [entry["step"] for entry in history] == [2, 4, 6, 8, 10]
    lowest = min(history, key=lambda entry: entry["metrics"]["loss"])
    assert best == {"step": lowest["step"], "metrics": lowest["metrics"]} != history[-1]
    assert (saved(), report["metrics"]) == ([10], history[-1]["metrics"])
    again = nestc_here("eval tiny.nest --checkpoint run/best --data opposite.csv --json").json
    assert (again["steps"], again["metrics"]) == (best["step"], pytest.approx(best["metrics"]))
    nestc_here(f"{TRAIN} --data day.csv --checkpoint plain")
    assert checksums("run") == checksums("plain")
    nestc_here(f"{RUN} --resume-from {best['step']}")
    assert (saved(), checksums("run")) == ([best["step"], 10], checksums("plain"))


@pytest.mark.slow
def test_patience_stops_a_resumed_run_at_the_same_step_and_the_next_day_goes_on(nestc_here):
    line = f"{RUN} --eval opposite.csv {BEST} --patience 2 --save-every 2 --epochs 9"
    report = nestc_here(line).json
    last = report["best"]["step"] + 4
    assert (report["stopped_early"], report["steps"], saved()[-1]) == (True, last, last)
    for lost in ([], [f"run/step-{last:09}"]):
        list(map(shutil.rmtree, lost))
        again = nestc_here(line).json
        assert (again["history"], again["steps"]) == (report["history"], last)
    write_day("day.csv", 16, 2)
    next_day = nestc_here(f"{RUN} --eval same.csv {BEST} --patience 2")
    assert f"scoring the best checkpoint, of step {last - 4}, on this --eval" in next_day.err
    assert next_day.json["best"]["step"] == last + 2
    assert [entry["step"] for entry in next_day.json["history"]] == [last + 2]


@pytest.mark.slow
def test_a_best_that_is_still_the_best_on_other_data_stays_with_its_new_score(nestc_here):
    nestc_here(f"{RUN} --eval same.csv --keep-best max:loss --eval-every 5")
    report = nestc_here(f"{RUN} --eval opposite.csv --keep-best loss --epochs 2").json
    listed = nestc_here("inspect run --json").json["best"]
    assert (listed["step"], listed["metrics"]) == (5, report["best"]["metrics"])
    assert listed["evaluated_on"] == [str(Path("opposite.csv").resolve())]
    nestc_here(f"{TRAIN} --data day.csv --checkpoint plain --epochs 2")
    assert checksums("run") == checksums("plain")


def test_a_warm_start_begins_a_new_run_once(nestc_here, program):
    nestc_here(RUN)
    program.write_text(program.read_text().replace("rows = 20", "rows = 30"))
    line = f"{TRAIN} --data day.csv --checkpoint new --warm-start run"
    first, again = nestc_here(line), nestc_here(f"{line} --epochs 2").json
    assert "note: from run/step-000000010, grown: users.weight" in first.err
    assert first.json["warm_start"]["kept"] == ["logit.weight", "logit.bias"]
    assert (first.json["resumed_at"], again["resumed_at"], again["warnings"]) == (0, 10, [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--patience 2", "it needs --keep-best"),
        ("--eval-every 2", "it needs --eval"),
        ("--eval same.csv --eval-every soon", "neither a number of steps nor a time"),
        ("--eval same.csv --keep-best aux", "no metric `aux`; did you mean `auc`?"),
        ("--eval same.csv --keep-best top:auc", "is not METRIC, min:METRIC or max:METRIC"),
        ("--follow --epochs 2", "--follow trains on each file exactly once"),
    ],
)
def test_wrong_options(nestc, options, cause):
    result = nestc(f"{RUN} {options}")
    assert (result.status, cause in result.err) == (2, True)
