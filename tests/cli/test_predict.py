"""`nestc eval`, `nestc predict` and `nestc export`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

from nestc.cli import launch
from nestc_runtime.job.predicting import output_file
from tests.support.ranks import build

SEEN = [[row % 3, row % 7, 4, 5][: row % 5] for row in range(70)]
PREDICT = "predict tiny.nest --checkpoint run --data rows.csv"
WITHOUT_NESTC = f"""\
import json, sys
for name in "nestc nestc_runtime nestc_codegen nestc_dsl numba triton pyarrow".split():
    sys.modules[name] = None
import torch
from served.renamed import Model
seen = {SEEN}
lists = torch.tensor(sum(seen, [])), torch.tensor(list(map(len, seen)))
outputs = Model()({{"user": torch.arange(70) % 20, "seen": lists}})
print(json.dumps(outputs["click"].flatten().tolist()))
"""


@pytest.fixture
def wanted(nestc_here, program):
    """Trains into `run`, and gives what the Python interface predicts for rows.csv."""
    lines = (f"{row % 20},{' '.join(map(str, seen))}\n" for row, seen in enumerate(SEEN))
    Path("rows.csv").write_text("user,seen\n" + "".join(lines))
    nestc_here("train tiny.nest --checkpoint run --seed 2 --set dense=adagrad(lr=0.1)")
    values = torch.tensor([value for seen in SEEN for value in seen])
    batch = {"user": torch.arange(70) % 20, "seen": (values, torch.tensor(list(map(len, SEEN))))}
    with build(program.read_text()).Trainer() as trainer:
        trainer.load("run", weights_only=True)
        (outputs,) = trainer.predict([batch])
    return pytest.approx(outputs["click"].flatten().tolist(), abs=1e-6)


def test_eval_gives_the_metrics_of_training_and_writes_nothing(nestc_here):
    lines = [f"{row % 20},{row % 3} 4,{row % 7 % 2}\n" for row in range(150)]
    for name, some in {"all": lines, "first": lines[:70], "rest": lines[70:]}.items():
        Path(f"{name}.csv").write_text("user,seen,click\n" + "".join(some))
    trained = nestc_here("train tiny.nest --checkpoint run --data all.csv --eval all.csv --json")
    files = {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}
    command = "eval tiny.nest --checkpoint run --data first.csv --data rest.csv"
    report = nestc_here(f"{command} --json").json
    assert (report["metrics"], report["samples"]) == (trained.json["metrics"], 150)
    assert f"on 150 samples\n  auc  {report['metrics']['auc']:.4f}" in nestc_here(command).out
    assert files == {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def test_csv_has_each_rows_prediction_in_order(nestc_here, wanted):
    assert nestc_here(f"{PREDICT} -o out/scores.csv --json").json["samples"] == 70
    assert pyarrow.csv.read_csv("out/scores.csv").to_pydict() == {"click": wanted}


@pytest.mark.slow
def test_two_ranks_write_one_parquet_file_in_order(nestc, wanted):
    assert nestc(f"{PREDICT} -o scores.parquet --ranks 2 --set batch=23").status == 0
    assert pyarrow.parquet.read_table("scores.parquet").to_pydict() == {"click": wanted}


@pytest.mark.slow
def test_a_failed_prediction_leaves_the_earlier_file(nestc_here, wanted):
    Path("scores.csv").write_text("earlier")
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "20,1\n")
    assert "`user` has id 20" in nestc_here(f"{PREDICT} -o scores.csv").err
    assert [path.read_text() for path in Path().glob("*scores*")] == ["earlier"]


@pytest.mark.parametrize(
    ("line", "number"),
    [
        (f"{PREDICT} -o out.csv", signal.SIGTERM),
        ("export tiny.nest --checkpoint run -o .", signal.SIGHUP),
    ],
)
def test_a_signal_leaves_nothing_behind(nestc, wanted, monkeypatch, line, number):
    def half_written(folder, _):
        Path(folder.job().task.output).write_text("half")
        os.kill(os.getpid(), number)

    before, handler = set(Path().iterdir()), signal.signal(signal.SIGHUP, signal.SIG_DFL)
    monkeypatch.setattr(launch, "_settings", lambda ranks: {})
    monkeypatch.setattr(launch, "_outcome", half_written)
    result = nestc(line)
    signal.signal(signal.SIGHUP, handler)  # the tests may run under nohup
    assert (result.err, set(Path().iterdir())) == (f"error: stopped by {number.name}\n", before)


def test_mistakes_are_named_before_any_rank_starts(nestc, program):
    Path("rows.csv").write_text("user,seen\n1,2\n")
    assert nestc(f"{PREDICT} -o scores.xlsx").status == 2
    assert "would be overwritten" in nestc(f"{PREDICT} -o rows.csv").err
    assert "cannot load run: there is no such folder" in nestc(f"{PREDICT} -o out.csv").err
    program.write_text(program.read_text().replace("output", "#").replace("metric", "#"))
    assert "nothing to evaluate" in nestc("eval tiny.nest --checkpoint run --data rows.csv").err
    assert "nothing to predict" in nestc("export tiny.nest --checkpoint run -o out").err


TOWERS = """
input item : id
table items (rows = 9, dim = DIM)
output item_vector = items[item]
output best = top_k(users[user], items, 2)
"""


@pytest.mark.slow
def test_kept_columns_stay_beside_their_rows_in_every_file(nestc_here, wanted):
    names = [f'00{row} "x", y' for row in range(70)]
    table = pyarrow.table({"name": names, "user": [n % 20 for n in range(70)], "seen": SEEN})
    pyarrow.parquet.write_table(table[:31], "first.parquet", row_group_size=7)
    pyarrow.parquet.write_table(table[31:], "second.parquet")
    command = "predict tiny.nest --checkpoint run --data first.parquet --data second.parquet"
    command += " --keep name --keep seen --keep user --set batch=16"
    assert nestc_here(f"{command} -o out.parquet").status == 0
    columns = table.to_pydict() | {"click": wanted}
    assert pyarrow.parquet.read_table("out.parquet").to_pydict() == columns
    assert nestc_here(f"{command} -o out.csv").status == 0
    assert pyarrow.csv.read_csv("out.csv").to_pydict() == columns | {"seen": list(map(str, SEEN))}


def test_kept_text_stays_text_and_what_cannot_be_kept_is_named(nestc_here, wanted):
    Path("rows.csv").write_text("code,user,seen\n007,1,2\n\n,3,4\n")
    nestc_here(f"{PREDICT} --keep code --keep 2 -o out.parquet")
    kept = pyarrow.parquet.read_table("out.parquet", columns=["code", "2"])
    assert kept.to_pydict() == {"code": ["007", ""], "2": ["1", "3"]}
    assert "there is no column `coda`" in nestc_here(f"{PREDICT} --keep coda -o out.csv").err
    assert "an output is named `click` too" in nestc_here(f"{PREDICT} --keep click -o out.csv").err
    Path("rows.csv").write_text("1,2,0\n3,4,1\n")
    assert "the data has no header" in nestc_here(f"{PREDICT} --keep code -o out.csv").err
    nestc_here(f"{PREDICT} --keep seen -o out.csv")
    assert pyarrow.csv.read_csv("out.csv")["seen"].to_pylist() == [2, 4]
    nested = pyarrow.table({"user": [1], "seen": [[2]], "more": [{"a": 1}]})
    pyarrow.parquet.write_table(nested, "rows.csv")
    assert "CSV cannot hold the column `more`" in nestc_here(f"{PREDICT} --keep more -o o.csv").err


@pytest.mark.slow
def test_only_one_tower_needs_only_its_own_columns_and_tables(nestc_here, program):
    program.write_text(program.read_text() + TOWERS)
    nestc_here("train tiny.nest --checkpoint run")
    Path("rows.csv").write_text("item\n3\n5\n")
    assert nestc_here(f"{PREDICT} --only item_vector -o out.parquet").err == ""
    vectors = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert "did you mean `best`?" in nestc_here(f"{PREDICT} --only bets -o out.csv").err
    nestc_here("export tiny.nest --checkpoint run --only item_vector -o served")
    weights = load_file("served/tiny/model.safetensors")
    assert vectors == {"item_vector": weights["items.weight"][[3, 5]].tolist()}
    assert "users.weight" not in weights
    Path("rows.csv").write_text("user\n3\n")
    nestc_here(f"{PREDICT} --only best -o out.parquet")
    assert pyarrow.parquet.read_schema("out.parquet").field("best").type.value_type == "int64"


def test_an_output_that_is_not_finite_names_its_row_and_writes_nothing(nestc_here, program):
    program.write_text(program.read_text() + "input n : float\noutput logged = log1p(n)")
    nestc_here("train tiny.nest --checkpoint run")
    Path("rows.csv").write_text("n\n" + "1\n" * 99 + "-3\n")
    refused = nestc_here(f"{PREDICT} --only logged -o out.csv")
    assert "the output `logged` is nan for row 100 of the data" in refused.err
    assert refused.status == 1 and not Path("out.csv").exists()


def test_vectors_and_tokens_become_lists(tmp_path):
    pairs, lengths = torch.tensor([[1.0, 2.5], [3.0, 4.0]]), torch.tensor([0, 2])
    for name in ("out.csv", "out.parquet"):
        with output_file(tmp_path / name) as file:
            file.add({"pair": pairs, "each": (pairs[:, :1], lengths), "both": (pairs, lengths)})
    columns = {"pair": pairs.tolist(), "each": [[], [1, 3]], "both": [[], pairs.tolist()]}
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict() == columns
    cells = pyarrow.csv.read_csv(tmp_path / "out.csv").to_pydict()
    assert {name: list(map(json.loads, column)) for name, column in cells.items()} == columns


@pytest.mark.slow
def test_an_export_runs_without_nestc_and_replaces_only_an_export(nestc_here, wanted):
    nestc_here("compile tiny.nest -o build")
    refused = nestc_here("export tiny.nest --checkpoint run -o build")
    assert "build/tiny exists and is not an exported model" in refused.err
    assert nestc_here("export tiny.nest --checkpoint run -o served").status == 0
    Path("served/tiny/notes.txt").write_text("mine")
    modes = {Path("served/tiny", n).stat().st_mode for n in ("notes.txt", "model.safetensors")}
    assert len(modes) == 1
    assert nestc_here("export tiny.nest --checkpoint run -o served --json").json["steps"] == 100
    Path("served/tiny").rename("served/renamed")
    assert Path("served/renamed/notes.txt").exists()
    assert json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_NESTC])) == wanted
