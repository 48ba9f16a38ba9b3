"""A run knows what it was trained on and with, and says when that changes."""

import json
import os
from pathlib import Path

import pytest

from nestc_runtime.checkpoints import manifest
from nestc_runtime.job import identity
from tests.support.ranks import build
from tests.support.runs import TRAIN, checksums, saved, write_day

RUN = f"{TRAIN} --checkpoint run"


@pytest.fixture(autouse=True)
def days(program):
    write_day("logs/1.csv", 20, 1)
    write_day("logs/2.csv", 12, 2)


def as_the_release_saved(folder):
    """Takes out all that a manifest has gained since."""
    path = Path(folder, "checkpoint.json")
    fields = json.loads(path.read_text())
    keys = "nestc_checkpoint", "pipeline", "steps", "seed", "position", "model", "parts"
    fields = {key: fields[key] for key in keys}
    keys = "data", "shuffle", "batch_size", "epoch", "batch", "steps", "samples", "loss"
    fields["position"] = {key: fields["position"][key] for key in keys}
    path.write_text(json.dumps(fields | {"sha256": manifest._digest(fields)}))


def test_repeated_data_is_all_trained_and_inspect_lists_it_with_the_metrics(nestc_here):
    write_day("test.csv", 9, 3)
    line = f"{RUN} --data logs/2.csv --data logs/1.csv --eval test.csv --save-every 2 --log log"
    report = nestc_here(line).json
    assert (report["samples"], report["warnings"]) == (32, [])
    first, last = nestc_here("inspect run --json").json["checkpoints"]
    files = [str(Path("logs", name).resolve()) for name in ("2.csv", "1.csv")]
    assert (first["step"], first["files"], first["unfinished_files"]) == (2, [], files)
    assert (last["step"], last["files"], last["metrics"]) == (4, files, report["metrics"])
    assert (last["incremental"], last["overrides"]) == (False, {"batch": "8"})
    assert last["bytes"] == sum(p.stat().st_size for p in Path(last["path"]).glob("parts-*/*"))
    settings, progress, evaluation = map(json.loads, Path("log").read_text().splitlines())
    assert (settings["event"], settings["settings"]["batch"]) == ("settings", "8")
    assert (progress["event"], progress["step"], progress["loss"]) == (
        "progress",
        4,
        report["loss"],
    )
    assert (evaluation["event"], evaluation["metrics"]) == ("evaluation", report["metrics"])
    next(Path(first["path"]).glob("parts-*/rank*")).unlink()
    listed = nestc_here("inspect run").out.splitlines()
    assert "cannot be loaded: its part parts-1/rank-0-0.safetensors is missing" in listed[1]
    assert f"auc {report['metrics']['auc']:.4f}" in listed[2]
    assert "there is no such folder" in nestc_here("inspect elsewhere").err


def test_generated_data_never_trains_a_model_that_has_seen_files(nestc_here, program):
    nestc_here(f"{RUN} --data logs")
    with build(program.read_text()).Trainer() as trainer:
        trainer.load("run")
        trainer.save("copy")
    as_the_release_saved("run/step-000000004")
    for options in ("--checkpoint run --eval logs", "--checkpoint copy", "--warm-start copy"):
        error = nestc_here(f"{TRAIN} {options}").json["error"]
        assert "was trained on files" in error
        assert "use `nestc eval`" in error
    assert (saved(), saved("copy")) == ([4], [])


def test_a_change_in_the_middle_of_a_file_makes_it_other_data(nestc_here, monkeypatch):
    monkeypatch.setattr(identity, "_SAMPLED_BYTES", 16)
    monkeypatch.setattr(identity, "_SETTLED_NANOSECONDS", 0)
    nestc_here(f"{RUN} --data logs/1.csv")
    with monkeypatch.context() as patch:
        patch.setattr(identity, "checksum", lambda path: pytest.fail("an untouched file is read"))
        assert "not the checkpoint's data" not in nestc_here(f"{RUN} --data logs/1.csv").err
    before = (path := Path("logs/1.csv")).stat()
    path.write_text(path.read_text().replace("\n10,", "\n11,"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "not the checkpoint's data" in nestc_here(f"{RUN} --data logs/1.csv").err
    assert saved() == [3, 6]


def test_held_out_data_that_is_or_was_trained_on_is_named(nestc_here):
    (warning,) = nestc_here(f"{TRAIN} --data logs --eval logs/2.csv --epochs 2").json["warnings"]
    assert warning.startswith("the --eval file logs/2.csv is also trained on, so")
    nestc_here(f"{RUN} --data logs/1.csv")
    Path("logs/1.csv").rename("test.csv")
    (warning,) = nestc_here(f"{RUN} --data logs --eval test.csv").json["warnings"]
    assert f"test.csv is also trained on, as {Path('logs/1.csv').resolve()}" in warning


def test_a_rate_of_zero_is_warned_of_only_past_the_schedules_end(nestc_here):
    line = f"{RUN} --set lr_schedule=linear(3) --data"
    assert nestc_here(f"{line} logs/1.csv").json["warnings"] == []
    (warning,) = nestc_here(f"{line} logs/2.csv").json["warnings"]
    assert warning.startswith("the learning rate is 0, so training changes no weight")


def test_a_changed_program_is_named_by_every_command_and_a_setting_is_noted(nestc_here, program):
    nestc_here(f"{RUN} --data logs")
    swapped = "sum(users[seen]), users[user]"
    program.write_text(program.read_text().replace("users[user], sum(users[seen])", swapped))
    predict = "predict tiny.nest --checkpoint run --data logs -o out.csv --json"
    for result in map(nestc_here, [predict, f"{RUN} --data logs --set batch=4"]):
        (warning,) = result.json["warnings"]
        assert "computes something else: `logit` was `linear(concat(users[user], sum(" in warning
    assert "note: since run/step-000000004 was saved: batch was 8, and is now 4" in result.err


def test_the_releases_checkpoints_resume_mid_epoch_and_under_new_only(nestc_here):
    line = "--data logs/1.csv --shuffle --save-every 2"
    nestc_here(f"{TRAIN} --checkpoint whole {line}")
    Path("run").mkdir()
    Path("whole/step-000000002").rename("run/step-000000002")
    as_the_release_saved("run/step-000000002")
    assert nestc_here(f"{RUN} {line}").json["samples"] == 20
    assert checksums("run") == checksums("whole")
    as_the_release_saved("run/step-000000003")
    report = nestc_here(f"{RUN} --data logs --new-only").json
    assert (report["samples"], report["warnings"]) == (12, [])
    assert len(nestc_here("inspect run --json").json["checkpoints"][-1]["files"]) == 2


def test_training_in_a_step_folder_is_refused_at_once(nestc):
    error = nestc(f"{TRAIN} --checkpoint run/step-000000116").json["error"]
    assert "`--checkpoint" in error
    assert "--resume-from 116`" in error
    assert not Path("run").exists()
