"""A run that is saved and loaded goes on as if it had never stopped."""

import functools

import pytest
import torch

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.manifest import read_manifest
from nestc_runtime.tables import rows
from tests.support.ranks import build, on_ranks
from tests.support.resumable import PROGRAM, assert_same, batches, everything, train


@functools.cache
def straight(steps):
    def body(trainer):
        train(trainer, 0, steps)
        return everything(trainer)

    return on_ranks(build(PROGRAM), 1, body, seed=3)[0]


@pytest.mark.slow
def test_load_with_batches_in_flight_gives_lookups_the_saved_values(tmp_path):
    def body(trainer):
        first = batches(trainer, 0, 1)
        losses = []
        for step in trainer.train(first * 9):  # every row is always in flight
            losses.append(float(step.loss))
            if len(losses) == 3:
                trainer.save(tmp_path)
                saved = everything(trainer)
            elif len(losses) == 6:
                trainer.load(tmp_path)
                assert_same(everything(trainer), saved)
        return losses, step.index

    for losses, last in on_ranks(build(PROGRAM, lookahead=2), 2, body):
        assert losses[6:] == losses[3:6]
        assert (len(set(losses)), last) == (6, 5)


def test_three_steps_on_two_ranks_and_three_on_three_equal_six(tmp_path):
    def before(trainer):
        train(trainer, 0, 3)
        trainer.save(tmp_path, position={"batch": 3})

    def after(trainer):
        train(trainer, trainer.load(tmp_path)["batch"], 6)
        return everything(trainer)

    on_ranks(build(PROGRAM, lookahead=2, micro_batches=2), 2, before, seed=3)
    other_schedule = build(PROGRAM, lookahead=0, micro_batches=1)
    for resumed in on_ranks(other_schedule, 3, after, seed=99):
        assert_same(resumed, straight(6), 1e-5)


def test_warm_up_and_adam_go_on_from_the_fifth_step(tmp_path):
    package = build(PROGRAM)
    with package.Trainer(seed=3) as trainer:
        train(trainer, 0, 4)
        trainer.save(tmp_path)
    with package.Trainer() as trainer:
        trainer.load(tmp_path)
        before = everything(trainer)
        train(trainer, 4, 5)
        after = everything(trainer)
    assert_same(after, straight(5))
    assert after["logit.bias.step"] == 5
    for name in ("logit.bias", "users.weight"):
        mean = after[f"{name}.exp_avg"] / (1 - 0.9**5)
        deviation = (after[f"{name}.exp_avg_sq"] / (1 - 0.999**5)).sqrt()
        moved = (before[name] != after[name]) & (deviation > 1e-3)
        assert moved.any()
        assert_same((before[name] - after[name])[moved], 0.05 * (mean / deviation)[moved], 1e-4)


def test_a_save_before_any_step_clears_the_optimizer_of_a_trained_model(tmp_path):
    with build(PROGRAM).Trainer(seed=3) as trainer:
        trainer.save(tmp_path)
        train(trainer, 0, 2)
        trainer.load(tmp_path)
        train(trainer, 0, 5)
        assert_same(everything(trainer), straight(5))


def test_no_part_holds_a_whole_table(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "FLOATS_AT_ONCE", 48)
    monkeypatch.setattr(parts, "PART_BYTES", 400)

    def save(trainer):
        train(trainer, 0, 2)
        trainer.save(tmp_path)
        return everything(trainer)

    def load(trainer):
        trainer.load(tmp_path)
        return everything(trainer)

    package = build(PROGRAM)
    saved = on_ranks(package, 2, save)[0]
    counts = [part.rows.get("users", 0) for part in read_manifest(tmp_path).parts]
    assert sum(counts) == 50
    assert max(counts) <= 8
    assert_same(on_ranks(package, 3, load)[2], saved)


def test_weights_alone_load_under_other_optimizers(tmp_path):
    with build(PROGRAM).Trainer(seed=3) as trainer:
        train(trainer, 0, 2)
        trainer.save(tmp_path)
        weights = trainer.state_dict()
    with build(PROGRAM, dense="adagrad(lr = 0.1)").Trainer() as trainer:
        trainer.load(tmp_path, weights_only=True)
        assert_same(trainer.state_dict(), weights)
        assert trainer.steps == 0
        assert not any(map(torch.any, trainer.optimizer_state().values()))


@pytest.mark.parametrize("dense", ["sgd(lr = 0.1, momentum = 0.9)", "adagrad(lr = 0.1)"])
def test_each_dense_optimizer_keeps_its_state(tmp_path, dense):
    with build(PROGRAM, dense=dense).Trainer() as trainer:
        train(trainer, 0, 2)
        trainer.save(tmp_path)
        losses, wanted = train(trainer, 2, 4), everything(trainer)
        trainer.load(tmp_path)
        assert train(trainer, 2, 4) == losses
        assert_same(everything(trainer), wanted)
