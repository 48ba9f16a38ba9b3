"""Warnings reach the user once, from any rank, and no message can drive a terminal."""

import os
import subprocess
import sys
import threading
import warnings

from nestc.cli import launch
from nestc.compiler import Package
from nestc_runtime.errors import NestWarning

WARNING_RANK = """\
import os, pathlib, sys, warnings
from nestc_runtime.errors import NestWarning
from nestc_runtime.job.folder import Blame, Failure, JobFolder
from nestc_runtime.job.warnings import diverting_warnings
folder, rank = JobFolder(pathlib.Path(sys.argv[1])), int(os.environ["RANK"])
with diverting_warnings(folder.put_warning):
    for text in ["on all", "on all", f"on rank {rank}"]:
        warnings.warn(text, NestWarning)
if rank == 1:
    folder.put_failure(Failure(Blame.NAMED, rank, "the end"))
sys.exit(rank)
"""


def test_every_ranks_warnings_are_shown_once_even_if_the_job_fails(nestc, monkeypatch):
    def start(folder, settings):
        command = [sys.executable, "-c", WARNING_RANK, folder.path]
        return subprocess.Popen(command, env=os.environ | settings)

    monkeypatch.setattr(launch, "_start", start)
    monkeypatch.setattr(launch, "GRACE_SECONDS", 60)
    result = nestc("train tiny.nest --ranks 2 --json")
    assert sorted(result.json["warnings"]) == ["on all", "on rank 0", "on rank 1"]
    assert all(result.err.count(f"warning: {text}\n") == 1 for text in result.json["warnings"])


def test_a_commands_own_warnings_come_from_any_thread(nestc, monkeypatch):
    assert nestc("compile tiny.nest -o build --json").json["warnings"] == []

    def write(package, folder):
        thread = threading.Thread(target=warnings.warn, args=("a cell \x1b[2J", NestWarning))
        thread.start()
        thread.join()
        return folder

    monkeypatch.setattr(Package, "write", write)
    result = nestc("compile tiny.nest -o build --json")
    assert result.json["warnings"] == ["a cell \\x1b[2J"]
    assert result.err == "warning: a cell \\x1b[2J\n"


def test_escapes_in_a_path_are_shown_as_text(nestc):
    title = "\x1b]0;title\x07\x9b2J\u202e"
    shown = "\\x1b]0;title\\x07\\x9b2J\\u202e"
    assert shown in nestc(f"train tiny.nest --data {title}.csv").err
    assert f"wrote {shown}/tiny" in nestc(f"compile tiny.nest -o {title}").out
