"""A bad checkpoint is refused by name and changes nothing; a bad save loses nothing."""

import errno
import json
import os
import re
import shutil
import threading

import pytest

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.source import Source
from nestc_runtime.errors import RankError, StateError, StepError
from tests.support.ranks import build, on_ranks, outcomes_on_ranks
from tests.support.resumable import PROGRAM, assert_same, everything, train

PART = "parts-1/rank-1-0.safetensors"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Checkpoints `1` and `2`, of one run on two ranks."""
    folder = tmp_path_factory.mktemp("saves")

    def body(trainer):
        for step in (1, 2):
            train(trainer, step - 1, step)
            trainer.save(folder / str(step))

    on_ranks(build(PROGRAM), 2, body)
    return folder


@pytest.fixture
def folder(saves, tmp_path):
    return shutil.copytree(saves / "2", tmp_path / "saved")


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def assert_refused(package, folder, message, ranks=1):
    def body(trainer):
        train(trainer, 0, 1)
        before = everything(trainer)
        with pytest.raises(StateError, match=re.escape(message)):
            trainer.load(folder)
        assert_same(everything(trainer), before)
        assert len(train(trainer, 1, 2)) == 1

    on_ranks(package, ranks, body, seed=5)


def flip_last_bit(path, saves):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edit(**fields):
    return lambda path, _: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = [
    (PART, lambda path, _: path.unlink(), f"part {PART} is missing"),
    (PART, lambda path, _: os.truncate(path, 100), f"part {PART} has 100 bytes"),
    (PART, flip_last_bit, f"part {PART} does not match its checksum"),
    (PART, lambda path, saves: shutil.copy(saves / "1" / PART, path), f"part {PART} does not"),
    ("parts-1/dense-0.safetensors", flip_last_bit, "part parts-1/dense-0.safetensors does not"),
    ("checkpoint.json", lambda path, _: path.unlink(), "it has no checkpoint.json"),
    ("checkpoint.json", lambda path, _: os.truncate(path, 100), "checkpoint.json is cut"),
    ("checkpoint.json", edit(steps=3), "checkpoint.json is damaged"),
    ("checkpoint.json", edit(nestc_checkpoint=3), "has format 3, but this nestc reads formats"),
    ("checkpoint.json", lambda path, _: path.write_text("[]"), "was not written by nestc"),
    (".", lambda path, _: shutil.rmtree(path), "there is no such folder"),
]


@pytest.mark.slow
def test_a_missing_cut_or_mismatched_part_is_refused_on_every_rank(saves, tmp_path):
    package = build(PROGRAM)
    for number, (file, damage, message) in enumerate(DAMAGE):
        folder = shutil.copytree(saves / "2", tmp_path / str(number))
        damage(folder / file, saves)
        assert_refused(package, folder, message, ranks=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ROWS = 50", "ROWS = 51", "table `users` has rows = 50 in the checkpoint, but 51"),
        ("HIDDEN = 6", "HIDDEN = 5", "weight `hidden.weight` is float32 of shape [6, 13] in the"),
        ("BUCKETS = 11", "BUCKETS = 12", "input `city` has hash = 11 in the checkpoint, but 12"),
        ("cities", "towns", "it lacks the program's table `towns`"),
        ("dense  = adam(", "dense = adam(amsgrad = true, ", "the dense optimizer is adam in the"),
    ],
)
def test_another_model_is_refused_by_its_first_difference(folder, old, new, message):
    assert_refused(build(PROGRAM.replace(old, new)), folder, message)


def test_a_manifest_that_an_editor_resaved_still_loads(folder):
    manifest = folder / "checkpoint.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    with build(PROGRAM).Trainer() as trainer:
        trainer.load(folder)
        assert trainer.steps == 2


def test_saving_over_a_checkpoint_removes_its_parts_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    (folder / "parts-1" / "mine.safetensors").write_text("mine")
    with build(PROGRAM).Trainer() as trainer:
        trainer.save(folder)
        trainer.save(folder)
    assert listing(folder) == [
        ".lock",
        "checkpoint.json",
        "notes.txt",
        "parts-1",
        "parts-1/mine.safetensors",
        "parts-3",
        "parts-3/dense-0.safetensors",
        "parts-3/rank-0-0.safetensors",
    ]


def test_saving_leaves_another_tools_manifest_alone(tmp_path):
    (tmp_path / "checkpoint.json").write_text("{}")
    with build(PROGRAM).Trainer() as trainer, pytest.raises(StateError, match="not written by"):
        trainer.save(tmp_path)
    assert listing(tmp_path) == [".lock", "checkpoint.json"]


@pytest.mark.parametrize(("rank", "file"), [(1, "rank-1-0.safetensors"), (0, files.DRAFT)])
def test_a_full_disk_is_named_on_every_rank_and_the_old_checkpoint_stays(
    folder, monkeypatch, rank, file
):
    before, fsync, mine = listing(folder), os.fsync, threading.local()

    def full(descriptor):
        if mine.rank == rank and any(folder.rglob(file if rank == 0 else f"parts-2/{file}")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def body(trainer):
        mine.rank = trainer.rank
        with pytest.raises(StateError, match=f"on rank {rank}: .*{file}: No space left"):
            trainer.save(folder)
        trainer.load(folder)
        return trainer.steps

    package = build(PROGRAM)
    monkeypatch.setattr(os, "fsync", full)
    assert on_ranks(package, 2, body) == [2, 2]
    assert listing(folder) == before


def test_ranks_that_share_no_folder_cannot_save(tmp_path):
    def body(trainer):
        trainer.save(tmp_path / str(trainer.rank))

    for outcome in outcomes_on_ranks(build(PROGRAM), 2, body):
        assert "rank 1: all ranks must save to one folder" in str(outcome.exception())
    assert listing(tmp_path) == ["0", "0/.lock"]


def test_a_read_that_fails_half_way_leaves_no_mixed_model_in_use(folder, monkeypatch):
    def unreadable(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(Source, "rows", unreadable)
    with build(PROGRAM).Trainer() as trainer:
        with pytest.raises(StateError, match="Input/output error"):
            trainer.load(folder)
        with pytest.raises(StepError, match="a checkpoint was half loaded"):
            trainer.state_dict()


class PerRank:
    """Stands for a package, and gives each rank a trainer of its own kind."""

    def __init__(self, *makers):
        self.Trainer = lambda seed, device, group: makers[group.rank()](device=device, group=group)


def test_ranks_with_different_programs_or_seeds_are_refused_at_start():
    one = build(PROGRAM).Trainer
    other = build(PROGRAM.replace("pipeline resumable", "pipeline other")).Trainer
    differing = {
        r"same program and settings, but rank 0 has `resumable` .* rank 1 has `other`": other,
        "same seed, but rank 0 has 0 and rank 1 has 4": lambda **options: one(4, **options),
    }
    for message, second in differing.items():
        for outcome in outcomes_on_ranks(PerRank(one, second), 2, lambda trainer: None):
            with pytest.raises(RankError, match=message):
                outcome.result()
