"""Training day after day: each new file once, whenever it comes, and rolling back."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from nestc_runtime.job import loop, votes
from nestc_runtime.job.progress import EpochProgress
from tests.support.runs import TRAIN, checksums, saved, write_day

NEW = f"{TRAIN} --data logs --new-only --shuffle --checkpoint"
DAYS = {2: 20, 9: 9, 10: 12}  # rows, by names that sort otherwise as text: 3, 2 and 2 steps


def deliver(*days):
    for day in days:
        write_day(f"logs/day{day}.csv", DAYS[day], day)


@pytest.fixture
def unbroken(nestc_here):
    deliver(*DAYS)
    report = nestc_here(f"{NEW} unbroken").json
    assert (report["steps"], report["samples"], saved("unbroken")) == (7, 41, [3, 5, 7])
    shutil.rmtree("logs")
    return checksums("unbroken")


def test_daily_commands_with_a_retry_a_move_and_a_stop_equal_one(nestc_here, unbroken, monkeypatch):
    deliver(2)
    assert nestc_here(f"{NEW} run").json["samples"] == 20
    assert "there is no file that the run has not trained on" in nestc_here(f"{NEW} run").err
    deliver(9, 10)
    with monkeypatch.context() as patch:
        advance = EpochProgress.advance
        patch.setattr(votes, "VOTE_SECONDS", 0)
        patch.setattr(
            EpochProgress, "advance", lambda *a: (advance(*a), os.kill(os.getpid(), signal.SIGTERM))
        )
        assert nestc_here(f"{NEW} run").json["error"].endswith("at step 4")
    Path("logs").rename("moved")
    report = nestc_here(f"{NEW.replace('logs', 'moved')} run --keep 1").json
    assert (report["samples"], report["warnings"], checksums("run")) == (41, [], unbroken)
    assert saved() == [3, 7], "the checkpoint from which the new files were begun is spared"
    files = nestc_here("inspect run --json").json["checkpoints"][-1]["files"]
    assert {str(Path(f"moved/day{day}.csv").resolve()) for day in DAYS} == set(files)


def test_a_trained_file_that_has_changed_is_refused_and_a_copy_is_warned_of(nestc_here):
    deliver(2)
    nestc_here(f"{TRAIN} --data logs --checkpoint run")
    write_day("logs/day2.csv", 21, 2)
    error = nestc_here(f"{NEW} run").json["error"]
    assert error.startswith("logs/day2.csv has changed since the run trained on it")
    deliver(2)
    shutil.copy("logs/day2.csv", "logs/day3.csv")
    (warning,) = nestc_here(f"{NEW} run").json["warnings"]
    assert warning.startswith("logs/day3.csv holds the same bytes as ")


@pytest.mark.slow
def test_a_rollback_is_applied_once_and_its_files_count_as_new(nestc_here, unbroken):
    deliver(2)
    write_day("logs/day9.csv", 30, flipped=True)
    nestc_here(f"{NEW} run")
    deliver(9)
    assert "rolled back to step 3" in nestc_here(f"{NEW} run --resume-from 3").err
    deliver(10)
    restarted = nestc_here(f"{NEW} run --resume-from 3")
    assert "--resume-from 3 has been applied already" in restarted.err
    assert (restarted.json["resumed_at"], checksums("run")) == (5, unbroken)
    nestc_here(f"{NEW} run")
    assert nestc_here(f"{NEW} run --resume-from 3").json["resumed_at"] == 3
    moved = [Path(each["path"]).name for each in nestc_here("inspect run --json").json["abandoned"]]
    assert moved == ["step-000000005", "step-000000007", "step-000000007.2"]
    assert "no checkpoint of step 4; it has 3, 5, 7" in nestc_here(f"{NEW} run --resume-from 4").err


def test_follow_waits_for_files_and_saves_after_each(nestc_here, unbroken, monkeypatch):
    def rename():
        assert saved() == [3]
        Path("logs/day9.csv.tmp").rename("logs/day9.csv")

    events = iter(
        [
            lambda: deliver(2),
            lambda: Path("logs/day3.csv").write_text("user,seen,click\n"),
            lambda: write_day("logs/day9.csv.tmp", DAYS[9], 9),
            rename,
            lambda: deliver(10),
            lambda: os.kill(os.getpid(), signal.SIGTERM),
        ]
    )
    monkeypatch.setattr(
        loop, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: next(events)()})
    )
    Path("logs").mkdir()
    result = nestc_here(f"{NEW.replace('new-only', 'follow')} run --save-every 1h")
    assert result.json == {"error": "stopped by SIGTERM; the run is saved in run at step 7"}
    assert (saved(), checksums("run")) == ([3, 5, 7], unbroken)


@pytest.mark.slow
def test_ten_days_and_a_follower_that_is_killed_equal_an_unbroken_run():
    study = [sys.executable, "-m", "benchmarks.days", "--kills=4", "--ranks=2"]
    found = json.loads(subprocess.check_output(study, cwd=Path(__file__).parents[2]))
    assert found["largest difference after ten days"] <= 1e-6
    assert (found["killed"], found["in a save"] > 0) == (4, True)


def test_a_retry_between_two_new_files_still_spares_the_last_good_model(nestc_here):
    deliver(2)
    nestc_here(f"{NEW} run")
    deliver(9)
    Path("logs/day10.csv").write_text("user,seen,click\n1,2,maybe\n")
    assert (nestc_here(f"{NEW} run --keep 1").status, saved()) == (1, [3, 5])
    deliver(10)
    assert (nestc_here(f"{NEW} run --keep 1").status, saved()) == (0, [3, 7])
