"""`nestc.compile`, as a notebook or a sweep uses it."""

import sys
from pathlib import Path

import pytest

import nestc

TEXT = """
pipeline swept
const WIDTHS = [3]
input x : float
graph { y = mlp(x, WIDTHS) }
loss mse(y, 0)
"""
PLANS = Path(__file__).parents[1] / "examples" / "plans"


def shapes_of(package):
    with package.Trainer(device="cpu") as trainer:
        return [len(x) for name, x in trainer.state_dict().items() if name.endswith("bias")]


@pytest.mark.slow
def test_an_edited_file_gives_a_new_package_and_the_earlier_ones_stay(tmp_path):
    file = tmp_path / "model.nest"
    file.write_text(TEXT)
    packages = [nestc.compile(file), nestc.compile(str(file), {"WIDTHS": (4, 2), "fuse": False})]
    file.write_text(TEXT.replace("[3]", "[5]"))
    packages += [nestc.compile(file), nestc.compile(nestc.parse(TEXT)), nestc.compile(source=TEXT)]
    assert list(map(shapes_of, packages)) == [[3], [4, 2], [5], [3], [3]]


def test_a_package_shows_its_plan_and_proof():
    package = nestc.compile(source=TEXT, overrides={"micro_batches": 3})
    assert "micro_batches 3" in package.plan
    assert str(package.proof).startswith("proved `swept`")


def test_a_wrong_program_or_plan_is_refused():
    with pytest.raises(nestc.ProgramError, match="no constant or setting is named `WIDTH`"):
        nestc.compile(source=TEXT, overrides={"WIDTH": 3})
    with pytest.raises(nestc.ProgramError, match=r"absent\.nest"):
        nestc.compile("absent.nest")
    with pytest.raises(nestc.Refuted):
        nestc.compile(source=TEXT, plan=PLANS / "update_inside_window.plan")


@pytest.mark.parametrize(
    ("arguments", "keywords", "advice"),
    [
        ((), {}, "either"),
        (("a.nest",), {"source": TEXT}, "either"),
        ((TEXT,), {}, "give a program's text as `source=`"),
        ((nestc.parse(TEXT), {"WIDTHS": [1]}), {}, "give the overrides to"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, keywords, advice):
    with pytest.raises(TypeError, match=advice):
        nestc.compile(*arguments, **keywords)


def test_a_module_may_lie_beside_the_program(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "beside.py").write_text("import torch\ndef make(): return torch.nn.Linear(1, 7)")
    text = TEXT.replace("mlp(x, WIDTHS)", 'module("beside:make", x, out = 7)')
    (tmp_path / "model.nest").write_text(text)
    assert shapes_of(nestc.compile(tmp_path / "model.nest")) == [7]
