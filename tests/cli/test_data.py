"""What the commands tell the reader, and what they show of its findings."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from nestc.cli import launch
from nestc_runtime.checkpoints.manifest import read_manifest, write_manifest
from tests.support.forks import ForkedRank

PROGRAM = """\
pipeline files
input user  : id(column = 1, missing = 0)
input tags  : ids(max = 3, hash = 20, column = 2, missing = 0)
input click : float(column = 4, positive = ["yes"])
table users (rows = 20, dim = 4)
graph { logit = linear(concat(users[user], sum(users[tags])), 1) }
loss   bce(logit, click)
metric auc = auc(logit, click)
output click = sigmoid(logit)
"""
TRAIN = "train files.nest --checkpoint run --json --data"


def test_header_quote_notes_and_warnings_reach_a_run_on_a_url(nestc_here):
    Path("files.nest").write_text(PROGRAM)
    Path("logs").mkdir()
    Path("logs/README.md").write_text("About these logs")
    Path("logs/a.csv").write_text('0,1,2,3\n1,"a,9,yes\n2,17^57,9,no\n')
    options = "--header yes --quote none"
    result = nestc_here(f"{TRAIN} {Path('logs').absolute().as_uri()} --new-only {options}")
    assert result.json["samples"] == 2 and "`17^57` is split" in result.json["warnings"][0]
    result = nestc_here(f"eval files.nest --checkpoint run --data logs --json {options}")
    assert (
        result.json["samples"] == 2 and "note: passed over, as not data: logs/README" in result.err
    )


def test_predict_keeps_a_row_of_bare_separators_and_warns_under_an_old_checkpoint(nestc_here):
    Path("files.nest").write_text(PROGRAM)
    Path("a.csv").write_text("1,['New York'],9,yes\n,,,\n2,b,9,no\n")
    assert nestc_here(f"{TRAIN} a.csv").json["samples"] == 2
    predict = "predict files.nest --checkpoint run --data a.csv -o out.parquet --json"
    assert nestc_here(predict).json["warnings"] == [] and len(pq.read_table("out.parquet")) == 3
    (step,) = Path("run").glob("step-*")
    write_manifest(step, replace(read_manifest(step), program=None))  # as nestc 0.1.0 did
    for line in (predict, f"{TRAIN} a.csv --epochs 2"):
        (warning,) = nestc_here(line).json["warnings"]
        assert warning.startswith("a.csv:1: column 2 (`tags`): `['New York']` has another key")


@pytest.mark.slow
def test_ranks_that_share_the_reading_train_as_one_does(nestc_here, nestc, monkeypatch):
    Path("logs").mkdir()
    for file in range(3):
        rows = (f"{n % 20},{n % 3} {n % 7},{n % 2}\n" for n in range(file, 700 * (file + 1)))
        Path(f"logs/{file}.csv").write_text("user,seen,click\n" + "".join(rows))
    line = (
        "train tiny.nest --data logs --shuffle --epochs 2 --eval logs/0.csv --eval-every 50 --json"
    )
    one = nestc_here(line).json
    monkeypatch.setattr(launch, "_start", lambda folder, settings: ForkedRank(folder, settings))
    three = nestc(f"{line} --ranks 3").json
    assert three["samples"] == one["samples"] == 2 * 4197
    assert three["loss"] == pytest.approx(one["loss"], abs=1e-5)


@pytest.mark.slow
def test_the_guide_s_metric_excludes_all_that_a_user_has_seen(nestc_here):
    """All 62 rows are equal, so the held-out last item is first only if no other is left."""
    Path("log.csv").write_text("".join(f"1,{n},{n}\n" for n in range(62)))
    nestc_here("histories log.csv -o out")
    example = Path(shutil.copy(Path(__file__).parents[2] / "examples/fuxi.nest", "."))
    equal = "dim = 8, init = constant(1), frozen = true"
    example.write_text(example.read_text().replace("dim = 64", equal))
    data = "--data out/train.parquet --eval out/test.parquet"
    result = nestc_here(f"train fuxi.nest --set ITEMS=62 --set SEEN=62 {data} --json")
    assert result.json["metrics"]["hr10"] == 1
