import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import nestc_dsl
from nestc_codegen import render
from nestc_codegen.names import MODULE_ATTRIBUTES
from nestc_runtime.dense.graph import DenseGraph
from nestc_runtime.errors import PackageError
from nestc_runtime.spec import PACKAGE_VERSION
from tests.support import production
from tests.support.dense_graphs import Model, files_of

ROOT = Path(__file__).parents[2]
GOLDEN = {
    "clicks": ROOT / "examples/clicks.nest",
    "everything": Path(__file__).parent / "everything.nest",
}
AWKWARD = [
    *("class", "class_", "None", "self", "batch", "seed", "torch", "nn", "len", "Lists", "loss"),
    *("forward", "training", "losses", "layer_names", "_modules", "modules", "l", "_", "_1"),
    *("__x", "x", "__class__", "part", "x_part", "x_dropout", "t_k", "Tensor", "super", "float"),
    *("n" * length for length in (28, 29, 60, 80, 90, 128)),
]
PROSE = "'; import os  # {{ 1 }} and, é, so on " * 5


def chain(names):
    """A program whose statements and outputs have these names, each statement with weights."""
    previous = ["f", *names]
    statements = [
        f"{name} = dropout(tanh(linear({before}, 2)), 0) + mean(t[k] * {before})"
        for name, before in zip(names, previous, strict=False)
    ]
    return "\n".join(
        [
            "pipeline p\ninput f : float\ninput k : ids(max = 3)\ntable t (rows = 3, dim = 2)",
            *("graph {", *statements, "}", f"loss mse({names[-1]}, 1)"),
            *(f"output {name} = {name} * 2" for name in names),
            *(f"metric {name} = auc(dot({name}, {name}), f)" for name in names[-6:]),
        ]
    )


def columns(kind, use):
    inputs = [f"input {name} : {kind}" for name in AWKWARD]
    output = f"concat({', '.join(use.format(name) for name in AWKWARD)})"
    tail = ["table tt (rows = 99, dim = 1)", f"loss mse({output}, 0)", f"output y = {output}"]
    return "\n".join(["pipeline p", *inputs, *tail])


def many_tables(count):
    return f"""
        pipeline p
        input c{{1..{count}}} : id
        table t{{1..{count}}} (rows = 3, dim = 2)
        loss mse(concat(t{{1..{count}}}[c{{1..{count}}}]), 0)
    """


PROGRAMS = {
    **{path.stem: path.read_text() for path in ROOT.glob("benchmarks/programs/*.nest")},
    **{name: path.read_text() for name, path in GOLDEN.items()},
    "sequences": (Path(__file__).parent / "sequences.nest").read_text(),
    "production": production.MODEL,
    "bare": "pipeline p\ninput x : float\ngraph { y = linear(x, 1) }\nloss mse(y, x)",
    "statements": chain(AWKWARD),
    "floats": columns("float", "{}"),
    "lists": columns("ids(max = 2)", "mean(tt[{0}]) + last(drop_last(tt[{0}]))"),
    "tables": many_tables(300),
    "keywords": f"""
        pipeline p
        input x : float
        graph {{
          y = module("tests.support.user_modules:Tower", x, out = 1, widths = [1, 1],
                     class = "{PROSE}", big = 1e30, flag = true)
        }}
        loss mse(-(-y) * 1e20, x)
    """,
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_package(name, golden):
    files = render(nestc_dsl.load(GOLDEN[name]), "the plan", "the proof")
    assert (files.pop("schedule.plan"), files.pop("proof.json")) == ("the plan", "the proof")
    for file, text in files.items():
        golden(f"packages/{name}/{file}", text)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for name, text in PROGRAMS.items():
        (folder / name).mkdir()
        for file, source in files_of(text).items():
            (folder / name / file).write_text(source)
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "check --isolated",
        "check --config pyproject.toml",
        "format --diff --config pyproject.toml",
    ],
)
def test_generated_code_passes_ruff(command, written):
    ruff = [sys.executable, "-m", "ruff", *command.split(), "--no-cache", written]
    done = subprocess.run(ruff, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_same_bytes_in_any_process_and_without_torch():
    script = (
        "import sys, nestc_codegen, nestc_dsl;"
        "print(nestc_codegen.render(nestc_dsl.parse(sys.argv[1]), '', ''));"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, PROGRAMS["everything"]]
    for seed in "12":
        found = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed})
        assert found.decode() == f"{files_of(PROGRAMS['everything'])}\n"


def test_a_package_imports_one_module_of_the_runtime(written):
    files = list(written.rglob("*.py"))
    assert "fused.py" in {file.name for file in files}
    pattern = r"(?m)^ *(?:from|import) (nestc_runtime(?: import |[.])\w+)"
    found = {name for file in files for name in re.findall(pattern, file.read_text())}
    assert found == {"nestc_runtime.generated", "nestc_runtime import generated"}


def test_a_package_from_a_newer_compiler_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr("nestc_codegen.package.PACKAGE_VERSION", PACKAGE_VERSION + 1)
    (tmp_path / "newer").mkdir()
    files = render(nestc_dsl.parse(PROGRAMS["bare"]), "", "")
    (tmp_path / "newer/__init__.py").write_text(files["__init__.py"])
    (tmp_path / "newer/spec.py").write_text("from nestc_runtime.generated import unheard_of")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PackageError, match=r"`newer` was generated by a newer nestc.*upgrade"):
        importlib.import_module("newer.spec")


def weights_of(dense):
    parts = ((*key.split(".", 1), value) for key, value in dense.state_dict().items())
    return {f"{dense.layer_names.get(head, head)}.{rest}": value for head, rest, value in parts}


def test_statements_may_have_any_name():
    odd, plain = Model(chain(AWKWARD)), Model(chain([f"s{n}" for n in range(len(AWKWARD))]))
    weights = weights_of(odd.dense)
    assert list(weights) == [f"{name}.{part}" for name in AWKWARD for part in ("weight", "bias")]
    plain.dense.load_state_dict(dict(zip(plain.dense.state_dict(), weights.values(), strict=True)))
    data = {"f": [1, 2], "k": [[0, 2], [1]]}
    outputs = odd.outputs(data)
    assert list(outputs) == AWKWARD
    torch.testing.assert_close(list(outputs.values()), list(plain.outputs(data).values()))


def test_inputs_may_have_any_name():
    numbers = list(range(len(AWKWARD)))
    data = {name: [number] for number, name in enumerate(AWKWARD)}
    assert Model(PROGRAMS["floats"]).outputs(data)["y"].tolist() == [numbers]
    model = Model(PROGRAMS["lists"])
    found = model.outputs({name: [ids * 2] for name, ids in data.items()})["y"]
    torch.testing.assert_close(found, 2 * model.tables["tt"][numbers].T)


def test_no_layer_hides_an_attribute_of_the_module():
    public = {name for name in {*dir(nn.Module()), *dir(DenseGraph)} if name[0] != "_"}
    assert public <= MODULE_ATTRIBUTES


def test_keywords_reach_the_constructor_as_they_were_written():
    given = Model(PROGRAMS["keywords"]).dense.y.given
    assert given == {"widths": [1, 1], "class": PROSE, "big": 1e30, "flag": True}


@pytest.mark.slow
def test_a_thousand_tables():
    model = Model(many_tables(1000))
    (loss,) = model.losses({f"c{n}": [2] for n in range(1, 1001)})
    rows = torch.cat([table[2] for table in model.tables.values()])
    torch.testing.assert_close(loss, rows.square().mean())


def test_weights_depend_on_the_seed_and_the_name_alone():
    def weight(names, seed):
        return weights_of(Model(chain(names), seed).dense)["b.weight"]

    generator = torch.get_rng_state()
    assert torch.equal(weight(["a", "b"], 0), weight(["c", "d", "b", "a"], 0))
    assert not torch.equal(weight(["a", "b"], 0), weight(["a", "b"], 1))
    assert torch.equal(torch.get_rng_state(), generator)


def test_weights_are_named_as_in_torch():
    names = set(weights_of(Model(PROGRAMS["everything"]).dense))
    assert {"states.0.weight", "states.1.bias", "crossed.1.weight", "tower.out.weight"} <= names
    assert {f"scaled.{key}" for key in nn.BatchNorm1d(1).state_dict()} <= names
