"""What the release generated, stored and documented gives the same results today."""

import hashlib
import json
import re
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file

from nestc.cli import app
from tests.release import replay
from tests.release.replay import FROZEN
from tests.support.commands import run_ranks_here
from tests.support.ranks import on_ranks

PACKAGES = sorted(program.stem for program in FROZEN.glob("programs/*.nest"))
PLANS = [FROZEN / "mine.plan", *sorted(FROZEN.glob("packages/*/schedule.plan"))]
PAGES = sorted(FROZEN.glob("docs/*.md"))
FLOAT = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


@pytest.fixture(autouse=True)
def beside_the_frozen_files(monkeypatch):
    """One table starts from a file, whose path is relative, and one program names a module."""
    monkeypatch.chdir(FROZEN)
    with replay.importing_from(FROZEN / "modules"):
        yield


def nestc(*arguments):
    assert app.run([str(argument) for argument in arguments]) == 0


def released(name):
    return load_file(FROZEN / "results" / f"{name}.safetensors")


def assert_close(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


def assert_trains_as_released(folder, name, ranks):
    with replay.importing_from(folder):
        package = import_module(name)
        for results in on_ranks(package, ranks, replay.results, replay.SEED):
            assert_close(results, released(name))


def test_no_frozen_file_has_changed():
    files = (x for x in FROZEN.rglob("*") if x.is_file() and "__pycache__" not in x.parts)
    found = {
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(FROZEN).as_posix()}"
        for file in files
    }
    assert found == set(FROZEN.with_suffix(".sha256").read_text().splitlines())


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", PACKAGES)
def test_a_released_package_gives_its_results(name, ranks):
    assert_trains_as_released(FROZEN / "packages", name, ranks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["released_fused", "released_sequences"])
def test_its_triton_kernels_give_them_too(name):
    """The interpreter is slow, and the second loss already shows the first step's update."""
    pytest.importorskip("triton")
    with (
        replay.importing_from(FROZEN / "packages"),
        import_module(name).Trainer(replay.SEED, "virtual") as trainer,
    ):
        losses = [float(step.loss) for step in trainer.train(replay.batches()[:2])]
    assert_close(losses, released(name)["losses"][:2].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_a_released_program_and_plan_compile_to_the_same_results(name, tmp_path):
    plan = FROZEN / "packages" / name / "schedule.plan"
    nestc("compile", f"programs/{name}.nest", "--plan", plan, "-o", tmp_path)
    assert_trains_as_released(tmp_path, name, ranks=2)


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: plan.parent.name)
def test_a_released_plan_is_proved(plan, capfd):
    nestc("prove", plan, "--json")
    assert json.loads(capfd.readouterr().out)["proved"]


def test_a_plan_written_by_hand_still_runs(tmp_path):
    nestc("compile", "programs/released_planned.nest", "--plan", "mine.plan", "-o", tmp_path)
    assert_trains_as_released(tmp_path, "released_planned", ranks=2)


def test_a_released_package_opens_its_checkpoint():
    expected = {key: x for key, x in released("released_layers").items() if key != "losses"}
    with (
        replay.importing_from(FROZEN / "packages"),
        import_module("released_layers").Trainer(device="cpu") as trainer,
    ):
        trainer.load("checkpoint")
        assert_close(replay.state(trainer), expected)


def test_a_released_export_gives_its_scores():
    assert_close(replay.exported_outputs(FROZEN / "export"), released("export"))


def test_a_released_checkpoint_exports_to_the_same_scores(tmp_path, monkeypatch):
    run_ranks_here(monkeypatch)
    nestc("export", "programs/released_layers.nest", "--checkpoint", "checkpoint", "-o", tmp_path)
    assert_close(replay.exported_outputs(tmp_path), released("export"))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_of_a_released_page_prints_the_same(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed, expected = replay.printed_by(page, nestc), page.with_suffix(".txt").read_text()
    assert FLOAT.split(printed) == FLOAT.split(expected)
    assert_close(*([*map(float, FLOAT.findall(text))] for text in (printed, expected)))
