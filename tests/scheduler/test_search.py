"""The simulator's choice of every `auto`. Sharding has its own file."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from nestc.cluster import CPU_CLUSTER, Cluster, read_cluster
from nestc.compiler import compile_program, plan_for
from nestc.search import settings_for
from nestc.simulator.events import Resource
from nestc.simulator.prediction import Simulator
from nestc.simulator.stages import Stages
from nestc_codegen.lower import lower
from nestc_dsl import load, parse
from nestc_runtime.plan import Keys, Kind, format_plan

ROOT = Path(__file__).parents[2]
TEXT = """
pipeline searched
input seen  : ids(max = 100)
input label : float
table items (rows = 1_000_000, dim = 128)
graph {
  tokens = relu(linear(items[seen], 128))
  logit  = linear(mean(tokens), 1)
}
loss bce(logit, label)
train { batch = 512 }
"""
ALONE = replace(CPU_CLUSTER, workers=1)
SLOW_LINK, FAST_LINK = (
    read_cluster(ROOT / "benchmarks" / "clusters" / f"{rate}.toml") for rate in ("1gbit", "100gbit")
)


def program(text=TEXT, **settings):
    return parse(text, overrides={key: str(value) for key, value in settings.items()})


def chosen(cluster, **settings):
    found = settings_for(program(**settings), cluster)
    return found.lookahead, found.micro_batches, found.early_rows


@pytest.mark.parametrize("cluster", [ALONE, FAST_LINK], ids=["alone", "a fast link"])
def test_a_cpu_with_nothing_to_hide_runs_a_plain_loop(cluster):
    assert chosen(cluster) == (0, 1, False)


@pytest.mark.slow
def test_a_cpu_hides_a_slow_link_with_its_tables_in_place():
    cramped = replace(SLOW_LINK, device_memory_gb=1e-3)  # which says nothing of a CPU
    package = compile_program(program(), cluster=cramped)
    estimate = package.search.estimate
    assert package.storage["items"].store == "auto" and package.plan.tables.resident
    assert estimate.busy.keys() == {Resource.CPU, Resource.NETWORK}
    assert estimate.step_ms < estimate.busy[Resource.CPU] + estimate.busy[Resource.NETWORK] / 2
    assert estimate.step_ms < 0.9 * package.search.unpipelined_ms()


@pytest.mark.parametrize(("clip_norm", "is_hidden"), [("none", True), (1, False)])
def test_a_cpu_hides_the_all_reduce_behind_the_backward_pass(clip_norm, is_hidden):
    text = """pipeline dense
    input x : floats(512)
    input label : float
    graph { logit = mlp(x, [512, 1]) }
    loss bce(logit, label)"""
    settings = {"batch": 8192, "lookahead": 1, "micro_batches": 1, "clip_norm": clip_norm}
    estimate = Simulator(SLOW_LINK).predict(program(text, **settings))
    exposed = estimate.step_ms - estimate.busy[Resource.CPU]
    assert (exposed < estimate.busy[Resource.NETWORK] / 10) == is_hidden


@pytest.mark.parametrize(("store", "is_in_tail"), [("auto", True), ("disk", False)])
def test_a_cpu_works_on_keys_while_the_last_gradients_travel(store, is_in_tail):
    """But a disk must be read during the dense pass."""
    settings = {"lookahead": 1, "micro_batches": 2, "early_rows": "false", "store": store}
    plan = compile_program(program(**settings), cluster=SLOW_LINK).plan
    kinds = [operation.kind for operation in plan.operations]
    tail = kinds[plan.operations.index(plan.of_kind(Kind.GRADIENTS)[-1]) : kinds.index(Kind.UPDATE)]
    assert ({Kind.PREFETCH, Kind.ROUTE, Kind.INDEX} <= set(tail)) == is_in_tail
    assert (set(plan.streams) == {"host", "compute", "comm"}) == is_in_tail


def test_one_cpu_pools_a_bag_where_its_rows_lie():
    """Sending rows would copy each of them twice, and its gradient too."""
    multihot = load(ROOT / "benchmarks" / "programs" / "multihot.nest")
    assert {x.way.send for x in settings_for(multihot, ALONE).sharding.values()} == {"sums"}


def test_a_cpu_reads_ahead_of_a_disk():
    assert chosen(ALONE, store="disk")[0] > 0 and chosen(ALONE, store="memory")[0] == 0


def test_micro_batches_are_chosen_only_where_they_hide_more_than_they_cost():
    assert chosen(Cluster())[:2] == (1, 1)
    assert chosen(Cluster(inter_host_gb_s=0.5, compute_tflops=1), batch=16384)[1] > 1


def test_what_the_program_sets_stands():
    assert chosen(FAST_LINK, lookahead=2, micro_batches=5) == (2, 5, False)
    assert chosen(FAST_LINK, early_rows="true") == (1, 1, True)
    assert chosen(SLOW_LINK, early_rows="true", lookahead=0)[::2] == (0, False)


def test_activations_that_do_not_fit_are_cut_into_more_micro_batches():
    whole = Simulator(ALONE).predict(program()).memory.to_json()["host_gb"]
    smaller = replace(ALONE, host_memory_gb=whole - 0.02)
    assert Simulator(smaller).predict(program()).timeline.plan.micro_batches > 1
    assert chosen(replace(ALONE, host_memory_gb=1e-3)) == chosen(ALONE)  # since nothing fits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onehot", "multihot"])
def test_the_choice_is_as_fast_as_any_on_a_grid(name):
    def step_ms(**settings):
        path = ROOT / "benchmarks" / "programs" / f"{name}.nest"
        return Simulator(SLOW_LINK).predict(load(path, settings)).step_ms

    forms = ("0", "false"), ("1", "false"), ("1", "true")
    steps = [
        step_ms(lookahead=ahead, early_rows=early, micro_batches=count, shard="table", send=send)
        for (ahead, early), count, send in product(forms, "124", ("rows", "sums"))
    ]
    assert step_ms() <= 1.01 * min(steps) < max(steps) / 1.1


def test_a_hand_written_plan_with_no_merge_gets_no_replicated_table(tmp_path):
    text, many = TEXT.replace("1_000_000", "3"), Cluster(workers=1024)
    assert settings_for(program(text, batch=8192), many).replicates
    plan = plan_for(program(text, shard="rows"))
    assert not plan.of_kind(Kind.MERGE)
    (path := tmp_path / "own.plan").write_text(format_plan(plan))
    assert compile_program(program(text, batch=8192), path, many).sharding["items"].way.shard != (
        "replicated"
    )


def test_very_many_tables_are_priced_by_size_at_nearly_their_own_cost():
    tables = "\n".join(f"table t{n} (rows = {int(10 * 1.07**n)}, dim = 8)" for n in range(1, 121))
    text = f"""pipeline wide
    input c{{1..120}} : id
    input label : float
    {tables}
    graph {{ logit = linear(concat(t{{1..120}}[c{{1..120}}]), 1) }}
    loss bce(logit, label)"""
    workload = Simulator().workload(lower(program(text)))
    assert len(workload.distinct_tables) < 25
    together, apart = (
        sum(load.owned(Keys()) for load in loads)
        for loads in (workload.distinct_tables, workload.tables)
    )
    assert together == pytest.approx(apart, rel=0.02)


@pytest.mark.parametrize("shard", ["rows", "table", "replicated"])
def test_tables_that_are_priced_together_cost_what_they_do_apart(shard):
    settings = {"shard": shard, "micro_batches": "2", "early_rows": "true", "store": "memory"}
    stages = Simulator().stages(load(ROOT / "benchmarks/programs/multihot.nest", settings))
    assert len(stages.workload.distinct_tables) <= 2
    apart = Stages(stages.plan, stages.workload, stages.dense, stages.workload.tables).costs()
    for operation, cost in stages.costs().items():
        assert cost.local == pytest.approx(apart[operation].local)
        assert cost.transfer.bytes == pytest.approx(apart[operation].transfer.bytes)
