"""An output is whole or absent, and its writer's own."""

import os
from pathlib import Path

import pytest

from nestc_runtime.core.whole_files import whole_file, whole_folder, write_text, write_texts
from nestc_runtime.errors import NestError


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_text() for p in folder.rglob("*")}


def test_two_writers_of_one_file_each_put_their_own_bytes(tmp_path):
    path = tmp_path / "scores.csv"
    with whole_file(path) as slow:
        slow.write_text("slow")
        write_text("quick", path)
        assert path.read_text() == "quick"
    assert contents(tmp_path) == {"scores.csv": "slow"}


@pytest.mark.parametrize("name", ["old.txt", "new.txt"])
def test_a_signal_leaves_what_was_there(tmp_path, name):
    write_text("old", tmp_path / "old.txt")
    with pytest.raises(KeyboardInterrupt), whole_file(tmp_path / name) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt), whole_folder(folder) as draft:
            write_texts({name: "half"}, draft)
            raise KeyboardInterrupt
    assert contents(tmp_path) == {"old.txt": "old"}


def test_a_signal_among_a_folders_moves_does_not_mix_old_and_new(tmp_path, monkeypatch):
    write_texts({"a": "old", "b": "old", "notes": "mine"}, tmp_path)

    def interrupted(source, target):
        monkeypatch.undo()
        source.replace(target)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), whole_folder(tmp_path) as draft:
        write_texts({"a": "new", "b": "new"}, draft)
        monkeypatch.setattr(Path, "replace", interrupted)
    assert contents(tmp_path) == {"a": "new", "b": "new", "notes": "mine"}


def test_a_link_is_written_through_and_the_mode_is_the_umasks(tmp_path):
    (link := tmp_path / "latest.svg").symlink_to("day2.svg")
    before = os.umask(0o027)
    try:
        write_text("picture", link)
    finally:
        os.umask(before)
    assert link.is_symlink()
    assert (tmp_path / "day2.svg").read_text() == "picture"
    assert link.stat().st_mode & 0o777 == 0o640


def test_a_failure_names_the_output_and_not_its_draft(tmp_path):
    write_text("", tmp_path / "file")
    with pytest.raises(NestError, match=r"cannot write .*file/out.svg: Not a directory"):
        write_text("picture", tmp_path / "file" / "out.svg")
