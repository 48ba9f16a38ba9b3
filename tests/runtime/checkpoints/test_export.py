"""An exported model predicts as the trainer does, and needs nothing of nestc."""

import ast
import importlib
import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from nestc.cli import app
from nestc_runtime.checkpoints.series import Series
from nestc_runtime.checkpoints.upkeep import roll_back
from nestc_runtime.errors import StateError
from tests.support.commands import run_ranks_here
from tests.support.ranks import build
from tests.support.resumable import PROGRAM, assert_same, batches, train
from tests.support.user_modules import Calibrated

EVERY_OPERATION = PROGRAM.replace("input price", "input times : ids(max = 3)\ninput price").replace(
    "  logit  = linear(hidden, 1)\n}\n",
    """\
  me      = users[user]
  tokens  = users[seen] * me
  first   = transformer(tokens, layers = 1, heads = 2)
  second  = hstu(first, layers = 1, heads = 2, times = times)
  states  = fuxi(second, layers = 1, heads = 2, times = times)
  past    = drop_last(states)
  pooled  = mean(users[drop_first(seen)]) + users[last(seen)] + last(past) + sum(drop_first(states))
  pairs   = layer_norm(concat(dot_interaction(me, pooled, cities[city]), fm(me, pooled)))
  class   = cross(concat(pairs, gelu(hidden)), layers = 2)
  tower   = module("tests.support.user_modules:Tower", me, tokens, out = 4, widths = [8, 4])
  crossed = max(users[hash_cross(seen, city, n = 50)]) + cities[bucketize(price, [0.5, 1])]
  focus   = sum(tokens * softmax(tokens + (seen == user), over = tokens)) * length(seen)
  gated   = where(price > 1, softmax(crossed), normalize(focus)) * slice(clamp(me, min = 0), 0, 1)
  logit   = mlp(class, [3, 1]) + dot(tanh(tower), gated) + mlp(-class, like = logit)
}
loss   sampled_softmax(past, users, drop_first(seen), negatives = 4, mask = click)
metric hits = hit_rate(last(past), users, last(seen), k = 3)
output past = past
output pairs = pairs
output best = top_k(last(past), users, 3, exclude = seen)
""",
)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """The model that `nestc export` makes of a program and a checkpoint."""

    def exported(text, checkpoint, *options):
        (tmp_path / "model.nest").write_text(text)
        line = [
            "export",
            tmp_path / "model.nest",
            "--checkpoint",
            checkpoint,
            "-o",
            tmp_path / "to",
            *options,
        ]
        assert app.run(list(map(str, line))) == 0
        (folder,) = (tmp_path / "to").iterdir()
        return importlib.import_module(folder.rename(tmp_path / tmp_path.name).name).Model()

    run_ranks_here(monkeypatch)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    return exported


def test_every_operation_is_exported_with_only_torch_numpy_and_safetensors(export, tmp_path):
    with build(EVERY_OPERATION).Trainer(seed=4) as trainer:
        train(trainer, 0, 3)
        trainer.save(tmp_path / "saved")
        given = batches(trainer, 3, 5)
        none = {k: (v[0][:0], v[1][:0]) if type(v) is tuple else v[:0] for k, v in given[0].items()}
        wanted = list(trainer.predict([*given, none]))
    model = export(EVERY_OPERATION, tmp_path / "saved").train()
    assert_same([model(batch) for batch in [*given, none]], wanted, 1e-5)
    needed = {name for file in tmp_path.rglob("*.py") for name in libraries_of(file)}
    assert needed - sys.stdlib_module_names == {"numpy", "safetensors", "torch"}
    assert not {"generated.py", "trainer.py"} & {file.name for file in tmp_path.rglob("*.py")}


def libraries_of(file):
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            yield statement.module.partition(".")[0]


WITH_EXTRA_STATE = """\
pipeline extra
input x : float
graph {
  y = module("tests.support.user_modules:Calibrated", x, out = 1)
  z = linear(y, 1)
}
loss mse(z, 0)
output y = y
"""


@pytest.mark.parametrize(
    "state", [{"scale": 3.0, 7: (torch.arange(3), [None, "é"], {2})}, torch.arange(5.0)]
)
def test_a_modules_extra_state_is_saved_loaded_and_exported(export, tmp_path, monkeypatch, state):
    package = build(WITH_EXTRA_STATE)
    monkeypatch.setattr(Calibrated, "state", state)
    with package.Trainer() as trainer:
        trainer.save(tmp_path / "saved")
        weights = trainer.state_dict()
    monkeypatch.setattr(Calibrated, "state", {"scale": 1.0})
    graphs = [export(WITH_EXTRA_STATE, tmp_path / "saved").dense]
    for load, source in (("load", tmp_path / "saved"), ("load_state_dict", weights)):
        with package.Trainer() as trainer:
            getattr(trainer, load)(source)
            graphs.append(trainer.model.dense.graph)
    assert [repr(graph.state_dict()["y._extra_state"]) for graph in graphs] == [repr(state)] * 3


def test_extra_state_that_would_need_pickle_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(Calibrated, "state", [range(3)])
    refusal = pytest.raises(StateError, match=r"`y._extra_state` cannot be saved.* class `range`")
    with build(WITH_EXTRA_STATE).Trainer() as trainer, refusal:
        trainer.save(tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_an_export_is_refused_since_it_would_freeze_the_batch(export, tmp_path):
    with build(PROGRAM).Trainer() as trainer:
        trainer.save(tmp_path / "saved")
        (batch,) = batches(trainer, 0, 1)
    batch = {name: x for name, x in batch.items() if name != "seen"}
    with pytest.raises(Exception, match=r"torch.jit.trace would keep this batch's ids"):
        torch.jit.trace(export(PROGRAM, tmp_path / "saved"), (batch,), strict=False)


def test_changes_bring_an_export_to_a_later_step_of_its_own_lineage(export, tmp_path, capsys):
    text = PROGRAM.replace("rows = ROWS,", "rows = dynamic, evict_after = 2,")
    run = Series(tmp_path / "run")

    def changes_since(step):
        line = f"export {tmp_path}/model.nest --checkpoint {run.folder} -o {tmp_path}/to --json"
        capsys.readouterr()
        app.run(f"{line} --since {step}".split())
        return json.loads(capsys.readouterr().out)

    with build(text.replace("rows = 13", "rows = 500")).Trainer() as trainer:
        asked = batches(trainer, 0, 5)
        for first, stop in ((0, 2), (2, 5)):
            train(trainer, first, stop)
            trainer.save(run.name(stop))
        wanted, weights = list(trainer.predict(asked)), trainer.state_dict()
        model = export(text.replace("rows = 13", "rows = 500"), run.name(2))
        path = changes_since(2)["changes"]
        changes = load_file(path)
        assert len(changes["users.evicted"]) > 0
        assert 0 < len(changes["cities.ids"]) <= 11
        model.apply_changes(path)
        assert (model.step, model.tables[0].ids.tolist()) == (5, weights["users.ids"].tolist())
        assert_same(list(map(model, asked)), wanted, 1e-6)
        with pytest.raises(Exception, match="since step 2, but this model holds step 5"):
            model.apply_changes(path)
        roll_back(run, 2)
        assert "it has no checkpoint of step 5; it has 2" in changes_since(5)["error"]
        trainer.load(run.folder)
        train(trainer, 6, 9)
        trainer.save(run.name(5))
    with pytest.raises(Exception, match="since another checkpoint of step 5"):
        model.apply_changes(changes_since(5)["changes"])


@pytest.mark.slow
def test_int8_rows_are_within_half_a_level_and_take_up_changes(export, tmp_path):
    text = PROGRAM.replace("rows = ROWS,", "rows = dynamic, evict_after = 2,")
    text += "output near = top_k(users[user], cities, 1)\n"
    run = Series(tmp_path / "run")
    with build(text).Trainer() as trainer:
        for first, stop in ((0, 2), (2, 5)):
            train(trainer, first, stop)
            trainer.save(run.name(stop))
        asked = batches(trainer, 9, 10)
        (wanted,), weights = list(trainer.predict(asked)), trainer.state_dict()
    model = export(text, run.name(2), "--tables", "int8")
    line = f"export {tmp_path}/model.nest --checkpoint {run.folder} -o {tmp_path}/to --since 2"
    changes = tmp_path / "to/resumable/changes-2-5.safetensors"
    app.run(line.split())
    with pytest.raises(Exception, match="export with the same --tables"):
        model.apply_changes(changes)
    app.run(f"{line} --tables int8".split())
    model.apply_changes(changes)
    for name in ("users", "cities"):
        table, rows = model.table(name), weights[f"{name}.weight"]
        half_a_level = (rows.amax(1) - rows.amin(1))[:, None] / 510
        assert table.weight.dtype == torch.uint8
        assert ((table.whole()[1] - rows).abs() <= half_a_level + 1e-6).all()
    assert_same(model(asked[0]), wanted, 0.01)
