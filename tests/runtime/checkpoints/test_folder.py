"""A folder has one writer and one newest checkpoint, and a reader keeps what it is reading."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nestc_runtime.checkpoints import files, parts, series, upkeep
from nestc_runtime.checkpoints.reading import open_checkpoint, reading
from nestc_runtime.checkpoints.series import Series, refuse_as_run
from nestc_runtime.errors import NestWarning, StateError
from tests.support.ranks import build, on_ranks
from tests.support.resumable import PROGRAM, assert_same, everything, train

ADMITTING = PROGRAM.replace("rows = ROWS,", "rows = dynamic, admit_after = 2,")
"""Its checkpoints have parts of every kind."""


@pytest.fixture(scope="module")
def package():
    return build(ADMITTING)


@pytest.fixture
def trainer(package):
    with package.Trainer() as trainer:
        yield trainer


@pytest.fixture
def run(tmp_path, trainer):
    """Its own checkpoint is of step 1, and it has the step folders 2 and 3."""
    run = Series(tmp_path / "run")
    for step, folder in enumerate([run.folder, run.name(2), run.name(3)], 1):
        train(trainer, step - 1, step)
        trainer.save(folder, position=step)
    return run


def test_the_newest_is_the_one_with_the_most_steps_wherever_it_lies(run, trainer):
    assert (trainer.load(run.folder), open_checkpoint(run.folder).folder) == (3, run.name(3))
    train(trainer, 3, 4)
    trainer.save(run.folder, position=4)
    assert (trainer.load(run.folder), open_checkpoint(run.folder).folder) == (4, run.folder)
    assert trainer.load(run.name(2)) == 2
    with pytest.warns(NestWarning, match="will give .*step-000000003, which has more steps"):
        trainer.save(run.folder)


def test_a_step_folder_never_changes_and_stands_for_itself(run, trainer, tmp_path):
    with pytest.raises(StateError, match="a step folder never changes"):
        trainer.save(run.name(2))
    (tmp_path / "link").symlink_to(run.name(2))
    for folder in (run.name(2), run.name(2) / "inside", tmp_path / "link", run.name(99)):
        with pytest.raises(StateError, match=r"--checkpoint .*run --resume-from (2|99)`"):
            refuse_as_run(folder)
    shutil.copytree(run.name(3), run.name(2) / run.name(3).name)  # as nestc 0.1.0 could leave it
    assert trainer.load(run.name(2)) == 2


def test_a_save_is_refused_while_another_writer_holds_the_folder(run, trainer, monkeypatch):
    monkeypatch.setattr(series, "LOCK_SECONDS", 0)
    with run.writing(), ThreadPoolExecutor(1) as other:
        for folder in (run.folder, run.name(9)):
            with pytest.raises(StateError, match="is saving there"):
                other.submit(trainer.save, folder).result()
    assert list(run.checkpoints().values()) == [1, 2, 3]


def test_what_is_being_read_is_not_pruned_replaced_or_moved(run, trainer, monkeypatch):
    with reading(run.name(2)):
        upkeep.prune(run, keep=1)
        monkeypatch.setattr(upkeep, "READER_SECONDS", 0)
        with pytest.raises(StateError, match="step-000000002 is being read"):
            upkeep.roll_back(run, 1)
    assert list(run.checkpoints().values()) == [1, 2]
    shutil.rmtree(run.name(2))
    with reading(run.folder) as checkpoint:
        trainer.save(run.folder)
        checkpoint.check_sizes()
    trainer.save(run.folder)
    assert [each.name for each in files.generations(run.folder)] == ["parts-3"]


def test_a_reader_that_is_overtaken_opens_the_next_checkpoint(run, trainer, monkeypatch):
    hold = files.being_read

    def overtaken(part):
        monkeypatch.undo()
        train(trainer, 3, 4)
        trainer.save(run.name(4))
        upkeep.prune(run, keep=1)
        return hold(part)

    monkeypatch.setattr(files, "being_read", overtaken)
    assert open_checkpoint(run.folder).folder == run.name(4)


def test_a_rollback_moves_every_later_checkpoint_and_loses_none(run, trainer):
    trainer.save(run.folder / "best")
    train(trainer, 3, 4)
    trainer.save(run.folder, position=4)
    with pytest.raises(StateError, match="no checkpoint of step 1; it has 2, 3, 4"):
        upkeep.roll_back(run, 1)
    upkeep.roll_back(run, 2)
    assert trainer.load(run.folder) == 2
    moved = {p.name: open_checkpoint(p).manifest.steps for p in run.folder.glob("abandoned/*")}
    assert moved == {"best": 3, "step-000000003": 3, "step-000000004": 4}
    assert trainer.load(run.folder / "abandoned/step-000000004") == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "writers"),
    [
        ({"shard": "rows"}, [{0}, {1}, {2}, {3}]),
        ({"shard": "rows", "groups": 2}, [{0}, {1}, {0}, {1}]),
        ({"shard": "replicated"}, [{0}] * 4),
    ],
    ids=["rows", "groups", "replicated"],
)
def test_under_an_unchanged_placement_a_rank_opens_only_its_own_parts(
    tmp_path, monkeypatch, settings, writers
):
    local = threading.local()

    def noting(opens):
        def noted(folder, part, *others):
            local.writers |= {part.writer} if part.kind != "dense" else set()
            return opens(folder, part, *others)

        return noted

    def body(trainer):
        local.writers = set()
        train(trainer, 0, 1)
        trainer.save(tmp_path)
        saved = everything(trainer)
        train(trainer, 1, 2)
        trainer.load(tmp_path)
        assert_same(everything(trainer), saved)
        return local.writers, saved

    for name in ("read_part", "check_content"):
        monkeypatch.setattr(parts, name, noting(getattr(parts, name)))
    opened, states = zip(*on_ranks(build(ADMITTING, **settings), 4, body), strict=True)
    assert list(opened) == writers
    monkeypatch.undo()
    other = build(ADMITTING, shard="table" if "groups" in settings else "rows", groups=1)
    for state in on_ranks(other, 4, lambda trainer: (trainer.load(tmp_path), everything(trainer))):
        assert_same(state[1], states[0])


@pytest.mark.slow
def test_the_folder_loads_after_each_of_some_races_between_processes():
    study = [sys.executable, "-m", "benchmarks.races", "--runs=10"]
    found = json.loads(subprocess.check_output(study, cwd=Path(__file__).parents[3]))
    assert [race["loaded afterwards"] for race in found.values()] == [10, 10, 10]
