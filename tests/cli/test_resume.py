"""`nestc train --checkpoint`: when it saves, what it keeps, and where it takes a run up."""

import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nestc_runtime.checkpoints import series
from nestc_runtime.distributed.network import Network
from nestc_runtime.job import votes
from nestc_runtime.job.progress import EpochProgress
from tests.support.runs import checksums, saved

RUN = "train tiny.nest --data data.csv --shuffle --seed 3 --set batch=8 --json --checkpoint"


@pytest.fixture(autouse=True)
def data(program):
    """Five steps an epoch, the last of them short."""
    write_data("data.csv", 35)


def write_data(name, rows):
    lines = (f"{row % 20},{row % 3} {row % 7},{row % 2}\n" for row in range(rows))
    Path(name).write_text("user,seen,click\n" + "".join(lines))


@pytest.fixture
def stopped(nestc_here, monkeypatch):
    """A run that gets SIGTERM in its seventh step, the second of its second epoch."""
    advance = EpochProgress.advance

    def signalled(progress, step):
        advance(progress, step)
        if step.index == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(EpochProgress, "advance", signalled)
        patch.setattr(votes, "VOTE_SECONDS", 0)
        return nestc_here(f"{RUN} run --epochs 3 --tensorboard logs")


def test_sigterm_saves_and_the_resumed_run_equals_an_unbroken_one(nestc_here, stopped):
    assert stopped.json == {"error": "stopped by SIGTERM; the run is saved in run at step 7"}
    assert (stopped.status, saved()) == (1, [5, 7])
    Path("data.csv").rename("moved.csv")
    moved = RUN.replace("data.csv", "moved.csv")
    resumed, whole = (nestc_here(f"{moved} {name} --epochs 3") for name in ("run", "whole"))
    assert "note: resuming from run/step-000000007" in resumed.err
    assert (resumed.json["steps"], resumed.json["samples"]) == (15, 105)
    assert resumed.json["loss"] == whole.json["loss"]
    assert checksums("run/step-000000015") == checksums("whole/step-000000015")
    assert saved() == [7, 10, 15]


def test_a_shuffled_epoch_does_not_go_on_under_another_max(nestc_here, stopped, program):
    program.write_text(program.read_text().replace("max = 3", "max = 2"))
    result = nestc_here(f"{RUN} run --epochs 3")
    assert result.status == 1 and "the order of --shuffle" in result.err and saved() == [5, 7]


def test_a_finished_run_repeats_its_report_goes_on_or_takes_new_data(nestc_here):
    first, again = (nestc_here(f"{RUN} run").json for _ in range(2))
    assert [again[key] for key in ("steps", "samples", "loss")] == [5, 35, first["loss"]]
    assert nestc_here(f"{RUN} run --epochs 2").json["steps"] == 10
    write_data("data.csv", 20)
    next_day = nestc_here(f"{RUN} run")
    assert "this is not the checkpoint's data" in next_day.err
    assert (next_day.json["samples"], saved()[-1]) == (20, 13)


def test_a_run_that_cannot_go_on_mid_epoch_is_refused_unless_told_to_restart(nestc_here, stopped):
    write_data("other.csv", 36)
    Path("shorter.nest").write_text(Path("tiny.nest").read_text().replace("max = 3", "max = 2"))
    changes = {
        ("--seed 3", "--seed 4"): "was saved with --seed 3, not 4",
        ("--shuffle", ""): "2 batches into epoch 2, and cannot go on from there, because the run",
        ("batch=8", "batch=4"): "saved with batch = 8, not 4",
        ("data.csv", "other.csv"): "the data has changed",
        ("tiny.nest", "shorter.nest"): "and with them the order of --shuffle",
    }
    for change, message in changes.items():
        assert message in nestc_here(f"{RUN.replace(*change)} run").json["error"]
    assert saved() == [5, 7]
    restarted = nestc_here(f"{RUN.replace('data.csv', 'other.csv')} run --restart-data").json
    assert (restarted["resumed_at"], restarted["samples"], saved()[-1]) == (7, 36, 12)


def test_only_the_last_few_are_kept_and_any_to_which_the_user_added(nestc_here):
    nestc_here(f"{RUN} run --save-every 2 --keep 2")
    assert saved() == [4, 5]
    Path("run/step-000000004/best.txt").write_text("mine")
    shutil.copytree("run/step-000000005", "run/step-000000099.partial")
    assert nestc_here(f"{RUN} run --save-every 3 --keep 1 --epochs 2").json["resumed_at"] == 5
    assert saved() == [4, 10]
    assert checksums("run/step-000000004")


def test_saves_come_by_the_clock(nestc_here, monkeypatch):
    monkeypatch.setattr(votes, "VOTE_SECONDS", 0)
    nestc_here(f"{RUN} run --save-every 0.000001s --keep 9")
    nestc_here(f"{RUN} slow --save-every 1h --epochs 2")
    assert (saved(), saved("slow")) == ([1, 2, 3, 4, 5], [10])


def test_a_damaged_checkpoint_is_refused_and_not_passed_over(nestc_here, stopped):
    Path("run/step-000000007/checkpoint.json").unlink()
    error = nestc_here(f"{RUN} run").json["error"]
    assert error.startswith("cannot load run/step-000000007: it has no checkpoint.json")
    assert saved() == [5, 7]


def test_two_runs_cannot_share_a_folder(nestc_here, monkeypatch):
    monkeypatch.setattr(series, "LOCK_SECONDS", 0)
    Path("run").mkdir()
    with Path("run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another `nestc train` is saving" in nestc_here(f"{RUN} run").json["error"]


@pytest.mark.parametrize(
    "options", ["--keep 2", "--checkpoint run --save-every 0", "--checkpoint run --save-every 1d"]
)
def test_wrong_options(nestc, options):
    assert nestc(f"train tiny.nest {options}").status == 2


def test_tensorboard_shows_each_step_once_across_a_resumption(nestc_here, stopped):
    shutil.rmtree("run/step-000000007")
    report = nestc_here(f"{RUN} run --epochs 2 --eval data.csv --tensorboard logs").json
    events = EventAccumulator("logs").Reload()
    losses, (auc,) = events.Scalars("train/loss"), events.Scalars("eval/auc")
    assert [event.step for event in losses] == list(range(1, 11))
    assert (losses[-1].value, auc.value) == pytest.approx(
        (report["loss"], report["metrics"]["auc"])
    )


def test_votes_thin_out_to_about_two_a_second(monkeypatch):
    now, voted = [0.0], []
    network = Network()
    monkeypatch.setattr(network, "all_gather_stacked", lambda x: voted.append(now[0]) or x[None])
    ballot = votes.Votes(network, lambda: now[0])
    for _ in range(200):
        now[0] += 1 / 64
        ballot.after_step(False)
    assert torch.tensor(voted).diff().tolist() == [1 / 32, 1 / 16, 1 / 8, 1 / 4, *[0.5] * 5]
