"""No result depends on the schedule: not by a loader's habits, a look, or a module's late fault."""

import functools
import warnings
from dataclasses import replace

import pytest
import torch

from nestc.prover import Refuted, prove
from nestc_runtime.checkpoints import loading
from nestc_runtime.errors import ModuleError, NestWarning
from tests.support.plans import edited, golden_plan
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import shares, state_of
from tests.support.stored_tables import batch_of, rows_of, stored, train

PLACES = [(1, lambda: "cpu"), pytest.param(2, hostile(), marks=pytest.mark.slow)]
package = functools.cache(stored)


class Rewinding:
    """Batch n has n samples."""

    def __iter__(self):
        self.given = 0
        return self

    def __next__(self):
        if self.given == 12:
            raise StopIteration
        self.given += 1
        return batch_of(*range(self.given))


def four_steps(trainer, batches, **options):
    steps = zip(range(4), trainer.train(batches, **options), strict=False)
    return [step.samples // trainer.world_size for _, step in steps]


@pytest.mark.filterwarnings("error::nestc_runtime.errors.NestWarning")
@pytest.mark.parametrize(("ranks", "device"), PLACES)
@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_loader_that_rewinds_itself_starts_again_with_restart(lookahead, ranks, device):
    def run(trainer):
        loader = Rewinding()
        epochs = [four_steps(trainer, loader, restart=True) for _ in range(2)]
        return epochs, [len(x["pooled"]) for x in trainer.predict(loader, restart=True)]

    found = on_ranks(package("rows = 40", lookahead=lookahead), ranks, run, device=device)
    assert found == [([[1, 2, 3, 4]] * 2, [*range(1, 13)])] * ranks


def test_without_it_only_a_users_own_iterator_gets_a_warning():
    with package("rows = 40", lookahead=1).Trainer(device="cpu") as trainer:
        loader, batches = Rewinding(), list(Rewinding())
        with warnings.catch_warnings(action="error", category=NestWarning):
            for stream in (iter(batches), (x for x in batches), map(dict, batches)):
                assert four_steps(trainer, stream) + four_steps(trainer, stream) == [*range(1, 9)]
            four_steps(trainer, loader)
            assert four_steps(trainer, loader, restart=False) == [5, 6, 7, 8]
        with pytest.warns(NestWarning, match="`Rewinding`.*`restart=True`") as caught:
            four_steps(trainer, loader)
        assert caught[0].filename == __file__


def hot_keys(steps=8):
    return [batch_of([0, step % 3], [1, 4 + step % 2], 2 + step) for step in range(steps)]


@pytest.mark.parametrize(("ranks", "device"), PLACES)
@pytest.mark.parametrize(
    ("table", "staleness"),
    [("rows = 40", 1), pytest.param("rows = dynamic, evict_after = 3", 2, marks=pytest.mark.slow)],
)
def test_with_staleness_looking_changes_nothing(table, staleness, ranks, device, tmp_path):
    def run(trainer, looks):
        own, losses, states = shares(hot_keys(), ranks)[trainer.rank], [], {}
        for step in trainer.train(own):
            losses.append(float(step.loss))
            if looks and step.index in (1, 6):
                trainer.evaluate(own[:2])
                next(trainer.predict(own))  # which is left in flight
            if looks and step.index == 3:
                trainer.save(tmp_path / "saved")
            if looks and step.index == 4:
                states = state_of(trainer)
        return losses, state_of(trainer), states

    def stop(trainer):
        train(trainer, shares(hot_keys(5), ranks)[trainer.rank])
        return state_of(trainer)

    def result(body):
        return on_ranks(package(table, staleness=staleness), ranks, body, device=device)[0]

    *looked, seen = result(functools.partial(run, looks=True))
    *unbroken, _ = result(functools.partial(run, looks=False))
    torch.testing.assert_close((looked, seen), (unbroken, result(stop)), rtol=0, atol=0)


def test_with_staleness_a_resumed_run_says_that_its_rows_are_fresh(tmp_path):
    with package("rows = 40", staleness=1).Trainer(device="cpu") as trainer:
        with warnings.catch_warnings(action="error", category=NestWarning):
            train(trainer, hot_keys(3))
            trainer.save(tmp_path)
            trainer.load(tmp_path)
            trainer.evaluate(hot_keys(1))
        with pytest.warns(NestWarning, match="restarts with fresh rows at step 3"):
            resumed = train(trainer, hot_keys(3))
        # A load that goes round the trainer drops the paused rows too.
        losses = []
        for step in trainer.train(hot_keys(1) + hot_keys(3)):
            losses.append(float(step.loss))
            if len(losses) == 1:
                loading.load(trainer.model, tmp_path)
        assert losses[1:] == resumed


@pytest.mark.parametrize(("ranks", "device"), PLACES)
def test_a_stale_read_does_not_lose_a_row_that_the_step_before_has_renewed(ranks, device):
    batches = [batch_of(7 if step in (0, 3, 4, 5) else 20 + step) for step in range(6)]

    def run(trainer):
        losses = []
        for step in trainer.train(shares(batches, ranks)[trainer.rank]):
            losses.append(float(step.loss))
            if step.index == 0:
                updated_once = rows_of(trainer, 7)
        return losses, float(updated_once.square().sum().square())

    built = package("rows = dynamic, evict_after = 3", staleness=1)
    losses, updated_once = on_ranks(built, ranks, run, device=device)[0]
    assert losses[3:5] == pytest.approx([updated_once] * 2)
    assert losses[5] < losses[4] < losses[0]


def test_a_stale_plan_that_cannot_see_a_renewal_is_proved_only_without_eviction():
    plan = golden_plan("serial")
    line = "  retrieve[t] on compute\n"
    assert prove(replace(plan, staleness=2), evicts=True)  # it is exact, so it needs to see none
    rows = "  rows.0[t] on compute\n"
    ahead = edited(
        replace(plan, staleness=1, slots=dict.fromkeys(plan.slots, 3)),
        *((f"{x}[t]", f"{x}[t+1]") for x in ("prefetch", "h2d", "route", "index")),
        ("read[t]", "read[t+1]"),
        (line, line.replace("[t]", "[t+1]") + line.replace("[t]", "'[t]")),
        (rows, rows.replace("[t]", "[t+1]")),
    )
    assert "no table has `evict_after`" in prove(ahead).assumptions
    with pytest.raises(Refuted, match="evicted that an earlier batch has renewed"):
        prove(ahead, evicts=True)


MODULE = """pipeline hiding; input x : floats(4)
graph {{ top = module("tests.support.user_modules:Hidden", x, out = 4, habit = "{}") }}
loss mse(top, 1)"""
SAMPLES = {"x": torch.arange(32.0).view(8, 4).sin()}


@pytest.mark.parametrize(("ranks", "device"), PLACES)
@pytest.mark.parametrize(("habit", "fault"), [("standardizes", "mixes"), ("drops", "is random")])
def test_a_module_is_refused_at_once_though_a_zero_layer_hides_it(habit, fault, ranks, device):
    def run(trainer):
        with pytest.raises(ModuleError, match=f"^step 0.*`top` {fault}"):
            train(trainer, shares([SAMPLES], ranks)[trainer.rank])

    on_ranks(build(MODULE.format(habit), micro_batches=4), ranks, run, device=device)


def test_a_module_is_tested_again_once_it_has_been_trained():
    with build(MODULE.format("centres_once_trained")).Trainer(device="cpu") as trainer:
        train(trainer, [SAMPLES])
        trainer.load_state_dict({"top.gate": torch.tensor(5.0)}, strict=False)
        with pytest.raises(ModuleError, match=r"^step 32: .*mixes samples"):
            train(trainer, [SAMPLES] * 40)
