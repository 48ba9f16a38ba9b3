"""An exported model predicts as the trainer does, and needs nothing of nestc."""

import ast
import importlib
import sys

import pytest

from nestc.cli import app
from tests.support.commands import run_ranks_here
from tests.support.ranks import build
from tests.support.resumable import PROGRAM, assert_same, batches, train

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
  logit   = mlp(class, [3, 1]) + dot(tanh(tower), me)
}
loss   sampled_softmax(past, users, drop_first(seen), negatives = 4)
metric hits = hit_rate(last(past), users, last(seen), k = 3)
output past = past
output pairs = pairs
output best = top_k(last(past), users, 3, exclude = seen)
""",
)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """The model that `nestc export` makes of a program and a checkpoint."""

    def exported(text, checkpoint):
        (tmp_path / "model.nest").write_text(text)
        line = [
            "export",
            tmp_path / "model.nest",
            "--checkpoint",
            checkpoint,
            "-o",
            tmp_path / "to",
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
