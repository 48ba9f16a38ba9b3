"""What the simulator counts, against what the real runtime sends and holds."""

import importlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nestc.cluster import Cluster
from nestc.simulator.calibration import Line, Sample
from nestc.simulator.events import Resource
from nestc.simulator.prediction import Simulator
from nestc_dsl import parse
from nestc_runtime.job.probing import probe
from nestc_runtime.job.surveying import survey
from nestc_runtime.job.tasks import Probe, Timing
from nestc_runtime.plan import Kind
from tests.support import reference
from tests.support.ranks import build, on_ranks
from tests.support.traffic import watch_traffic

EXAMPLES = Path(__file__).parents[2] / "examples"
RANKS, SAMPLES, STEPS = 4, 6, 40
# The simulator ignores that messages are padded to four floats, which would show in ones so small.
TEXT = reference.program().replace("dim = 6", "dim = 8")
SETTINGS = {"batch": RANKS * SAMPLES, "micro_batches": 2, "shard": "rows", "send": "rows"}


def program_with(settings):
    return parse(TEXT, overrides={key: str(value) for key, value in settings.items()})


def batches(count, samples=SAMPLES, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def ids(table, count):
        chances = 1 / torch.arange(1.0, reference.ROWS[table] + 1)
        return torch.multinomial(chances, count, replacement=True, generator=generator)

    threes = torch.full((samples,), 3)
    return [
        {
            "user": ids("users", samples),
            "item": ids("items", samples),
            "topics": (ids("tags", 3 * samples), threes),
            "history": (ids("items", 3 * samples), threes),
            "price": torch.zeros(samples),
            "label": torch.zeros(samples),
        }
        for _ in range(count)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"early_rows": "true"}, {"groups": 2}, {"send": "sums"}, {"cluster": "keys"}],
    ids=str,
)
def test_each_exchange_carries_the_bytes_predicted(monkeypatch, changes):
    settings, messages, sent = SETTINGS | changes, watch_traffic(monkeypatch), Counter()
    package = build(TEXT, **settings)
    on_ranks(package, RANKS, lambda t: list(t.train(batches(2 + STEPS, seed=t.rank))))
    for message, size in messages.items():
        if 0 < message.batch <= STEPS:  # all the first's rows go early, and the last's go late
            sent[message.operation.name] += size
    simulator = Simulator(Cluster(workers=RANKS, workers_per_host=1, skew=1, list_fill=0.75))
    if "cluster" in changes:
        found = survey(importlib.import_module(f"{package.__name__}.spec").SPEC, batches(200))
        simulator = replace(simulator, survey=found)
    kinds = (Kind.EARLY, Kind.ROWS, Kind.GRADIENTS, Kind.LATE, Kind.MERGE)
    costs = simulator.stages(program_with(settings)).costs()
    predicted = {o.name: cost.transfer.bytes for o, cost in costs.items() if o.kind in kinds}
    assert predicted == pytest.approx({n: sent[n] / RANKS / STEPS for n in predicted}, rel=0.1)


def test_dealing_carries_the_bytes_predicted_and_is_hidden_by_a_lookahead(monkeypatch):
    settings, messages = SETTINGS | {"balance": "tokens"}, watch_traffic(monkeypatch)
    on_ranks(build(TEXT, **settings), RANKS, lambda t: list(t.train(batches(1))))
    moved = sum(size for m, size in messages.items() if m.operation.kind is Kind.BALANCE) / RANKS
    gathered = 8 * (1 + SAMPLES) * (RANKS - 1)  # a count and the costs, which are not watched
    simulator = Simulator(Cluster(workers=RANKS, list_fill=0.75))
    costs = simulator.stages(program_with(settings)).costs()
    (predicted,) = (cost.transfer.bytes for o, cost in costs.items() if o.kind is Kind.BALANCE)
    assert predicted == pytest.approx(moved + gathered, rel=0.1)
    for lookahead, step_ms in ((0, 45), (1, 40)):
        program = program_with(settings | {"lookahead": lookahead})
        found = simulator.from_costs(program, {Kind.BALANCE: 5, Kind.DENSE: 40})
        assert found.step_ms == pytest.approx(step_ms)


@pytest.mark.parametrize("name", ["clicks", "criteo", "next_video", "sasrec", "fuxi"])
def test_the_dense_model_has_the_parameters_counted(name):
    text = (EXAMPLES / f"{name}.nest").read_text()
    model = importlib.import_module(f"{build(text).__name__}.dense").Dense(0)
    real = sum(parameter.numel() for parameter in model.parameters())
    assert Simulator().stages(parse(text)).dense.parameters == pytest.approx(real, rel=0.03)


@pytest.mark.slow
def test_a_probe_times_every_kind_at_two_sizes_and_the_link():
    def body(trainer):
        return probe(trainer, lambda samples: batches(3, samples, trainer.rank), samples=8)

    first, second = on_ranks(build(TEXT, **SETTINGS), 2, body)
    assert first.link_gb_s == second.link_gb_s > 0
    assert [timing.samples for timing in first.timings] == [8, 2]
    plan = Simulator().stages(program_with(SETTINGS)).plan
    assert first.timings[0].local_ms.keys() == {operation.kind for operation in plan.operations}


def test_calibration_tells_the_cost_of_starting_from_that_of_size():
    """Two dense passes take 3 ms each and half a millisecond a sample."""
    timings = [Timing(samples, 0, {"dense": 6 + samples / 2}, other_ms=0) for samples in (64, 16)]
    settings = SETTINGS | {"batch": 64}
    real = Probe(1, True, None, None, timings)
    simulator = Simulator(Cluster(workers=1)).calibrated(program_with(settings), real)
    for micro_batches, expected in ((1, 35), (2, 38), (8, 56)):
        prediction = simulator.predict(program_with(settings | {"micro_batches": micro_batches}))
        assert prediction.step_ms == pytest.approx(expected, rel=0.02)
        assert prediction.limit is Resource.CPU


@pytest.mark.parametrize("small_ms", [0.1, 12])
def test_noise_never_gives_a_negative_cost(small_ms):
    line = Line.through([Sample(2, 100, 10), Sample(2, 25, small_ms)])
    assert line.a_start >= 0 and line.a_unit >= 0 and line.at(2, 100) == pytest.approx(10)
