"""A pt2 or ONNX graph gives what `predict` gives, for any batch, where there is no nestc."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nestc.cli import app
from tests.support import graph_runner
from tests.support.commands import run_ranks_here
from tests.support.graph_runner import load_graph
from tests.support.ranks import build
from tests.support.resumable import assert_same, batches, train

pytestmark = pytest.mark.slow
FORMATS = ["pt2", "onnx"]
PROGRAMS = os.environ.get("NESTC_TEST_PROGRAMS", "").split()  # see .ci/every-export

EVERY_OPERATION = """\
pipeline every
input user    : id
input city    : id(hash = 11)
input device  : id(hash = 1_000_000_000_000)
input seen    : ids(max = 6)
input times   : ids(max = 6)
input tags    : ids(max = 4, padding = 0, hash = 13, stride = 2)
input weights : floats(max = 6, missing = 1)
input offers  : ids(max = 3)
input now     : id
input price   : float(missing = 0.75)
input profile : floats(3)
table items   (rows = 50, dim = 4, init = normal(std = 0.5))
table cities  (rows = 13, dim = 4, init = normal(std = 0.5), dtype = bf16)
table users   (rows = dynamic, dim = 4, init = normal(std = 0.5))
table devices (rows = dynamic, dim = 4, init = uniform(-1, 1), dtype = fp16)
graph {
  me      = users[user] + devices[device] + cities[city]
  tokens  = items[seen] * me * weights
  first   = transformer(tokens, layers = 1, heads = 2)
  states  = fuxi(drop_last(first), layers = 1, heads = 2, times = drop_last(times))
  offered = items[offers]
  ranked  = hstu(tokens, layers = 1, heads = 2, times = times, candidates = offered, now = now)
  pooled  = mean(cities[tags]) + items[last(seen)] + last(states) + sum(drop_first(first))
  pairs   = layer_norm(concat(dot_interaction(me, pooled, cities[city]), fm(me, pooled), profile))
  tower   = module("tests.support.user_modules:Folded", me, out = 2)
  crossed = max(items[hash_cross(seen, city, n = 50)]) + cities[bucketize(price, [0.5, 0.75, 1])]
  focus   = sum(tokens * softmax(tokens + (seen == last(offers)), over = tokens)) * length(seen)
  gated   = where(price > 1, softmax(crossed), normalize(focus)) * slice(clamp(me, min = 0), 0, 1)
  view    = concat(cross(gelu(pairs), layers = 1), tanh(tower), softplus(gated), log1p(abs(price)))
  normed  = dropout(batch_norm(view, group = 2), 0.25)
  logit   = mlp(normed, [3, 1])
}
loss mse(logit + slice(sum(ranked), 0, 1), 1)
output linear = logit
output view   = view
output again  = view
output ranked = ranked
output best   = top_k(me, items, 48, exclude = seen)
output alike  = top_k(me, users, 3)
train { batch = 12 }
"""


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Runs `nestc export` on what `trained` has left, and gives its JSON."""

    def run(options):
        line = f"export {tmp_path}/model.nest --checkpoint {tmp_path}/saved -o {tmp_path}/to --json"
        capsys.readouterr()
        app.run(f"{line} {options}".split())
        return json.loads(capsys.readouterr().out)

    run_ranks_here(monkeypatch)
    return run


def trained(text, folder, steps=3):
    """Saves a program and its checkpoint. Gives batches of every shape, and `predict`'s outputs."""
    (folder / "model.nest").write_text(text)
    with build(text).Trainer(seed=4) as trainer:
        train(trainer, 0, steps)
        trainer.save(folder / "saved")
        given = list(of_every_shape(trainer.spec, *batches(trainer, steps, steps + 1)))
        return list(map(flat, given)), list(map(flat, trainer.predict(given)))


def of_every_shape(spec, batch):
    """Its ids are the batch's, and for a hashed input also the least and the greatest."""
    random = torch.Generator().manual_seed(0)

    def column(declared, lengths):
        pool = batch[declared.name][0] if declared.is_list else batch[declared.name]
        if declared.hash:
            pool = torch.cat([pool[:6], torch.tensor([-(2**63), -1, 0, 2**63 - 1])])
        elif declared.missing is not None and pool.is_floating_point():
            pool = torch.cat([pool[:6], pool[:1] * torch.nan])
        elif declared.name in ("times", "now"):
            pool = torch.randint(2**40, (99,), generator=random) >> torch.arange(99) % 40
        count = sum(lengths) if declared.is_list else len(lengths)
        values = pool[torch.randint(len(pool), (count,), generator=random)]
        return (values, torch.tensor(lengths, dtype=torch.int64)) if declared.is_list else values

    for lengths in (
        [],
        [0],
        [1],
        [2],
        [5],
        [0, 0, 0],
        [1, 1],
        [0, 3, 0, 60, 1, 7, 2, 0],
        [*range(33)],
    ):
        yield {each.name: column(each, lengths) for each in spec.inputs_of(spec.predict)}


def flat(columns):
    """As a graph takes and gives them."""
    tensors = {}
    for name, column in columns.items():
        is_list = isinstance(column, tuple)
        tensors |= {name: column[0], f"{name}.lengths": column[1]} if is_list else {name: column}
    return tensors


@pytest.mark.parametrize("path", PROGRAMS or ["every operation"])
def test_a_program_gives_what_predict_gives(path, export, tmp_path):
    text = Path(path).read_text() if PROGRAMS else EVERY_OPERATION
    given, wanted = trained(text, tmp_path)
    reports = [export(f"--format {form}") for form in FORMATS]
    for form, report in zip(FORMATS, reports, strict=True):
        assert report.get("output") == str(tmp_path / "to" / f"{report.get('name')}.{form}"), report
        assert (report["inputs"], report["outputs"]) == (list(given[0]), list(wanted[0]))
    torch.save([dict(reversed(batch.items())) for batch in given], tmp_path / "to/batches.pt")
    subprocess.run([sys.executable, "-I", graph_runner.__file__, tmp_path / "to"], check=True)
    for report in reports:
        assert_same(torch.load(f"{report['output']}.outputs"), wanted, 1e-5)


SMALL = """\
pipeline small
input user  : id
input item  : id
input seen  : ids(max = 3)
input hours : floats(max = 3)
table users (rows = 9, dim = 8, init = normal(std = 1))
table items (rows = 20, dim = 8, init = normal(std = 1))
graph {
  taste = users[user] + sum(users[seen] * hours)
}
loss mse(dot(taste, items[item]), 1)
output user = taste
output item_vector = items[item]
train { batch = 8 }
"""
GOOD = {"user": [8, 0], "seen": [1, 2, 3], "seen.lengths": [1, 2]}
GOOD |= {"hours": [1.0, 2.0, 3.0], "hours.lengths": [1, 2]}
FAULTS = [
    ({"user": [9, 0]}, "input `user` has an id out of range: table `users` has rows 0 to 8"),
    ({"seen": [1, -1, 3]}, "input `seen` has an id out of range"),
    ({"seen.lengths": [1, 1]}, "input `seen` has lengths that"),
    ({"seen.lengths": [4, -1]}, "input `seen` has lengths that"),
    ({"hours": [1.0, torch.nan, 3.0]}, "input `hours` is NaN or infinite"),
    ({"hours.lengths": [2, 1]}, "inputs `seen` and `hours` go together, but their lengths differ"),
    ({"user": [8]}, "size|number of samples"),
]


@pytest.mark.parametrize("form", FORMATS)
def test_one_tower_in_int8_refuses_bad_batches(form, export, tmp_path):
    given, wanted = trained(SMALL, tmp_path)
    report = export(f"--format {form} --only user --tables int8")
    name = "user.output" if form == "onnx" else "user"
    assert (report["inputs"], report["outputs"]) == (list(GOOD), [name])
    assert ("`user.output`" in str(report.get("warnings"))) == (form == "onnx")
    graph = load_graph(Path(report["output"]))
    error = graph({name: given[-1][name] for name in GOOD})[name] - wanted[-1]["user"]
    assert 1e-4 < error.abs().max() < 0.05
    for fault, message in FAULTS:
        with pytest.raises(Exception, match=message):
            graph({name: torch.tensor(x) for name, x in (GOOD | fault).items()})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('Hidden", tanh(taste), habit = "asserts", width = 8', "the module of `own` failed"),
        ('RowByRow", taste', "`own` works only for some sizes of batch"),
        ('RowByRow", taste, above = 100', "`own` works only for some sizes of batch"),
        ('Centred", taste, group = 2', "the module of `own` has a `group`"),
    ],
)
def test_a_module_that_cannot_be_traced_is_refused_by_name(call, message, export, tmp_path):
    module = f'  own = module("tests.support.user_modules:{call}, out = 8)\n}}\noutput own = own\n'
    trained(SMALL.replace("}\nloss", f"{module}loss"), tmp_path, steps=0)
    (tmp_path / "to").mkdir()
    error = export("--format pt2 --only own")["error"]
    assert message in error
    assert "`--format package` has no such limit" in error
    assert not list((tmp_path / "to").iterdir())


def test_large_tables_go_beside_the_onnx_file(export, tmp_path, monkeypatch):
    given, wanted = trained(SMALL, tmp_path)
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    report = export("--format onnx --only item_vector")
    files = sorted((tmp_path / "to").rename(tmp_path / "moved").iterdir())
    assert [file.name for file in files] == ["small.onnx", "small.onnx.data"]
    assert report["bytes"] == sum(file.stat().st_size for file in files)
    found = load_graph(files[0])({"item": given[-1]["item"]})
    assert_same(found, {"item_vector": wanted[-1]["item_vector"]})


def test_what_no_graph_can_do_is_refused_at_once(export, monkeypatch):
    assert "only a package can take up changes" in export("--format pt2 --since 1")["error"]
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install 'nestc[onnx]'" in export("--format onnx")["error"]
