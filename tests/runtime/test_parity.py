"""No schedule, device or number of ranks changes what a plain PyTorch loop computes.

NESTC_TEST_EFFORT=20 tries twenty times as many runs.
"""

import math
import os
import random
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from nestc.cluster import CPU_CLUSTER, Cluster
from nestc_runtime.errors import BatchError
from tests.support import reference
from tests.support.marks import slow_after
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import DENSE, SPARSE, Reference, assert_same_state, state_of

# Every setting that must leave the result alone. A new one needs only a line here.
SCHEDULE = {
    "lookahead": [0, 1, 2, 3],
    "micro_batches": [1, 2, 3, 4],
    "cluster": ["none", "keys"],
    "early_rows": ["false", "true"],
    "balance": ["none", "tokens"],
    "shard": ["rows", "table", "replicated"],
    "send": ["rows", "sums"],
    "groups": [1, 1, 2, 3],
}
STEPS = 7  # enough for a key to rest for four steps and come back


@dataclass(frozen=True)
class Run:
    """How training is carried out."""

    schedule: dict = field(default_factory=dict)
    ranks: int = 2
    hostile: bool = True
    uneven: bool = True
    seed: int = 0
    machines: Cluster | None = None  # that it is planned for

    def device(self):
        return hostile(self.seed)() if self.hostile else "cpu"


def random_run(chance):
    return Run(
        {setting: chance.choice(values) for setting, values in SCHEDULE.items()},
        ranks=chance.choice([1, 2, 3]),
        hostile=chance.random() < 0.6,
        uneven=chance.random() < 0.6,
        seed=chance.randrange(1000),
    )


# Hypothesis favours the simplest values; a generator that it seeds spreads a few runs evenly.
RANDOMS = st.randoms(use_true_random=True)
RUNS = RANDOMS.map(random_run)
OPTIMIZERS = RANDOMS.map(lambda chance: (chance.choice([*SPARSE]), chance.choice([*DENSE])))


def examples(count):
    count *= int(os.environ.get("NESTC_TEST_EFFORT", "1"))
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )


def compare(run, sparse="sgd", dense="sgd", clip_norm=None, staleness=0, rates=("none", None)):
    """Trains both ways, checks every rank against the plain loop, and returns that loop."""
    lr_schedule, lr_factor = rates
    text = reference.program(sparse, dense, clip_norm)
    asked = {"staleness": staleness, "lr_schedule": lr_schedule, **run.schedule}
    package = build(text, machines=run.machines, **asked)
    batches = reference.global_batches(STEPS, seed=run.seed)
    shares = reference.shares(batches, run.ranks, run.seed if run.uneven else None)

    def train(trainer):
        first = trainer.state_dict()
        losses = [float(step.loss) for step in trainer.train(shares[trainer.rank])]
        return first, losses, state_of(trainer)

    results = on_ranks(package, run.ranks, train, run.seed, run.device)
    plain = Reference(results[0][0], sparse, dense, clip_norm, staleness, lr_factor)
    expected_losses = plain.train(batches)
    for _, losses, state in results:
        assert losses == pytest.approx(expected_losses, abs=1e-5)
        assert_same_state(state, plain.state())
    return plain


@pytest.mark.slow
@examples(20)
@given(RUNS, OPTIMIZERS)
def test_weights_and_optimizer_state_equal_the_plain_loop(run, optimizers):
    compare(run, *optimizers)


@pytest.mark.slow
@examples(6)
@given(RUNS, st.sampled_from([None, 0.05]))
def test_a_cpu_s_own_order_of_operations(run, clip_norm):
    schedule = run.schedule | {"lookahead": run.schedule["lookahead"] or 1, "early_rows": "false"}
    compare(replace(run, schedule=schedule, machines=CPU_CLUSTER), clip_norm=clip_norm)


@pytest.mark.parametrize("lookahead", range(4))
@pytest.mark.parametrize("micro_batches", slow_after(1, [2, 1, 3, 4]))
def test_every_nesting_of_lookahead_and_micro_batches(lookahead, micro_batches):
    """Each sparse optimizer meets each lookahead, micro-batch count and number of ranks."""
    case = 4 * lookahead + micro_batches
    cluster = "keys" if case % 5 < 2 else "none"
    schedule = {"lookahead": lookahead, "micro_batches": micro_batches, "cluster": cluster}
    schedule |= {"shard": "rows", "early_rows": "true" if case % 3 else "false"}
    sparse, dense = [*SPARSE][(lookahead + micro_batches) % 4], [*DENSE][lookahead]
    compare(Run(schedule, ranks=[2, 3, 1, 2][micro_batches - 1], seed=case), sparse, dense)


@pytest.mark.slow
@examples(6)
@given(RUNS, OPTIMIZERS)
def test_one_norm_clips_all_gradients(run, optimizers):
    assert max(compare(run, *optimizers, clip_norm=0.3).norms) > 0.3


def test_a_norm_below_the_limit_is_left_alone():
    assert max(compare(Run(), clip_norm=100).norms) < 100


@pytest.mark.slow
@pytest.mark.parametrize(("staleness", "lookahead"), [(1, 0), (1, 3), (2, 0), (2, 1)])
def test_staleness_reads_rows_exactly_that_old_and_loses_no_update(staleness, lookahead):
    run = random_run(random.Random(4 * staleness + lookahead))
    run.schedule["lookahead"] = lookahead
    compare(run, "adagrad", staleness=staleness)


ACTIONS = ["go on", "go on", "go on", "evaluate", "load", "break", "fail"]


@pytest.mark.slow
@examples(8)
@given(RUNS, RANDOMS)
def test_no_interruption_of_the_loop_shows_the_schedule(run, chance):
    """After each step the user does something, or the last rank has a bad batch in its place."""
    actions = chance.choices(ACTIONS, k=STEPS)
    batches = reference.global_batches(STEPS, seed=run.seed)
    shares = reference.shares(batches, run.ranks, run.seed if run.uneven else None)
    last = [
        {} if does == "fail" else share for share, does in zip(shares[-1], actions, strict=True)
    ]

    def body(trainer):
        first, stream = trainer.state_dict(), iter([*shares[:-1], last][trainer.rank])
        plain, steps = Reference(first, "adam"), trainer.train(stream)
        for batch, action in zip(batches, actions, strict=True):
            if action == "fail":
                with pytest.raises(BatchError):
                    next(steps)
            else:
                assert [float(next(steps).loss)] == pytest.approx(plain.train([batch]), abs=1e-5)
            if action == "evaluate":
                found = trainer.evaluate(shares[trainer.rank][:2])
                assert found == pytest.approx(plain.metrics(batches[:2]), abs=1e-5)
            elif action == "load":
                trainer.load_state_dict(first)
                plain.model.load_state_dict(first)
            elif action in ("break", "fail"):
                steps = trainer.train(stream)
        assert_same_state(state_of(trainer), plain.state())

    on_ranks(build(reference.program("adam"), **run.schedule), run.ranks, body, 0, run.device)


RATES = {
    "warmup(4)": [0.25, 0.5, 0.75, 1, 1, 1, 1],
    "linear(6, warmup = 2, floor = 0.2)": [0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2],
    "cosine(4)": [(2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4, 0, 0, 0, 0],
}


@pytest.mark.slow
@pytest.mark.parametrize("lr_schedule", RATES)
def test_a_schedule_scales_every_rate_at_its_own_step(lr_schedule):
    factors = [*RATES[lr_schedule], 0]  # torch asks for one more after the last step
    run = Run({"lookahead": 2}, ranks=1)
    compare(run, "adam", "adamw", rates=(lr_schedule, lambda step: factors[step - 1]))
