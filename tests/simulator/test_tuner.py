from dataclasses import replace
from itertools import product

import pytest

from nestc import tuner
from nestc.cluster import CPU_CLUSTER, Cluster
from nestc.prover import Refuted
from nestc.search import descent, space
from nestc.simulator.prediction import Simulator
from nestc_dsl import parse

TEXT = """
pipeline tuned
input seen  : ids(max = 200)
input label : float
table items (rows = 1_000_000, dim = 128)
graph { logit = mlp(sum(items[seen]), [1024, 1]) }
loss bce(logit, label)
train { batch = 4096 }
"""
TWO_HOSTS = Cluster(workers=2, workers_per_host=1, inter_host_gb_s=1, compute_tflops=0.05)
SIMPLE = {"lookahead": "1", "micro_batches": "1", "early_rows": "false"}
BY_ROWS = {"shard": "rows", "send": "rows"}


def tuned(cluster, fixed, text=TEXT):
    return tuner.tune(lambda choice: parse(text, overrides=choice), Simulator(cluster), fixed)


@pytest.mark.slow
def test_the_search_finds_what_trying_everything_finds():
    fixed = BY_ROWS | {"groups": "1"}
    grid = product(("0", "1", "2"), ("1", "2", "4", "16"), ("false", "true"))
    programs = (parse(TEXT, overrides=fixed | dict(zip(SIMPLE, x, strict=True))) for x in grid)
    steps = [Simulator(TWO_HOSTS).predict(program).step_ms for program in programs]
    assert tuned(TWO_HOSTS, fixed).best.prediction.step_ms <= 1.01 * min(steps) < max(steps) / 1.5


def test_a_slow_link_gets_sums_though_the_program_asks_for_rows():
    text = TEXT + "schedule { send = rows }"
    tuning = tuned(replace(TWO_HOSTS, inter_host_gb_s=0.1), SIMPLE, text)
    assert tuning.settings["send"] == "sums"
    assert tuning.best.prediction.step_ms < tuning.before.step_ms / 2


@pytest.mark.parametrize(("rows", "is_grouped"), [("1_000_000", False), ("2_000", True)])
def test_groups_are_chosen_when_they_share_most_of_their_rows(rows, is_grouped):
    cluster = Cluster(workers=64, workers_per_host=8, inter_host_gb_s=0.01)
    tuning = tuned(cluster, SIMPLE | BY_ROWS, TEXT.replace("1_000_000", rows))
    assert (tuning.settings["groups"] != "1") == is_grouped


def test_the_programs_own_settings_stand_when_none_searched_is_better(monkeypatch):
    monkeypatch.setattr(space, "MICRO_BATCHES", (1,))
    tuning = tuned(TWO_HOSTS, BY_ROWS, TEXT + "schedule { micro_batches = 5 \n cluster = keys }")
    assert (tuning.settings["micro_batches"], tuning.settings["cluster"]) == ("5", "keys")


@pytest.mark.slow
def test_every_candidate_is_proved(monkeypatch):
    """The scheduler goes wrong only for one that would not have been chosen."""
    plan_of = descent.plan_of

    def careless(settings):
        plan = plan_of(settings)
        return replace(plan, slots={}) if settings.lookahead else plan

    monkeypatch.setattr(descent, "plan_of", careless)
    with pytest.raises(Refuted):
        tuned(replace(CPU_CLUSTER, workers=1), {"micro_batches": "1"})
