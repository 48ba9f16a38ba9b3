"""The formulas, against the real runtime's counts and against hand-worked cases."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nestc.cluster import Cluster, read_cluster
from nestc.drawing.curves import scaling_svg
from nestc.simulator.costs import read_costs
from nestc.simulator.events import Resource
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.network import Peers, all_reduce, all_to_all
from nestc.simulator.prediction import Point, Simulator, scaling
from nestc_dsl import load, parse
from nestc_runtime.plan import Kind

ROOT = Path(__file__).parents[2]
INSTANT = Cluster(latency_us=0, message_us=0, intra_host_gb_s=10, inter_host_gb_s=1)
LARGE = read_cluster(ROOT / "examples" / "clusters" / "large.toml")


def trillion(**settings):
    return load(ROOT / "benchmarks" / "trillion.nest", {k: str(v) for k, v in settings.items()})


def test_an_all_to_all_takes_as_long_as_its_slower_link():
    assert all_to_all(8e6, Peers(8), INSTANT).ms == pytest.approx(4)  # 4 MB leave the host
    assert all_to_all(8e6, Peers(4), INSTANT).ms == pytest.approx(0.6)
    assert all_to_all(8e6, Peers(2, stride=4), INSTANT).ms == pytest.approx(4)
    assert all_to_all(8e6, Peers(1), Cluster()).ms == 0


def test_an_all_reduce_sends_each_hosts_sum_between_hosts_once():
    assert all_reduce(8e6, Peers(8), INSTANT).ms == pytest.approx(1.2 + 2)
    assert all_reduce(8e6, Peers(2, stride=4), INSTANT).bytes == pytest.approx(8e6)
    assert all_reduce(8e6, Peers(1), Cluster()).ms == 0


def test_the_nested_step_is_within_5_percent_of_the_papers():
    costs = read_costs(str(ROOT / "examples" / "clusters" / "paper-costs.json"))

    def step_ms(**settings):
        return Simulator().from_costs(trillion(early_rows="false", **settings), costs).step_ms

    assert step_ms(lookahead=0, micro_batches=1) == pytest.approx(5794)
    assert step_ms(lookahead=1, micro_batches=8) == pytest.approx(1896, rel=0.05)


@pytest.mark.parametrize(
    ("slow", "limit"),
    [
        ({"compute_tflops": 1}, Resource.COMPUTE),
        ({"inter_host_gb_s": 0.01}, Resource.NETWORK),
        ({"host_memory_gb_s": 0.1}, Resource.HOST_MEMORY),
        ({"bus_gb_s": 0.01}, Resource.BUS),
        ({"key_ns": 100_000}, Resource.CPU),
    ],
)
def test_the_slow_resource_is_named(slow, limit):
    prediction = Simulator(replace(LARGE, **slow)).predict(trillion(micro_batches=2))
    assert prediction.limit is limit
    assert prediction.busy[limit] <= prediction.step_ms * (1 + 1e-6) < sum(prediction.busy.values())


def test_memory_holds_each_workers_rows_and_their_state():
    memory = Simulator(LARGE).predict(trillion()).memory
    assert memory.host["tables"] == pytest.approx(2e9 * (512 + 1) * 4 / 1536)


def test_what_does_not_fit_is_refused():
    with pytest.raises(DoesNotFit, match=r"each host needs 2,05\d GB.*`host_memory_gb` is 1,500"):
        Simulator(replace(LARGE, workers=16)).predict(trillion(WORKERS=16))
    with pytest.raises(DoesNotFit, match=r"activations.*`device_memory_gb` is 64"):
        Simulator(LARGE).predict(trillion(micro_batches=1, batch=2048 * 1536))


def test_sending_a_row_once_keeps_traffic_the_same_for_any_micro_batches():
    def sent(micro_batches, kind):
        program = trillion(micro_batches=micro_batches, early_rows="false")
        costs = Simulator(LARGE).stages(program).costs()
        return [cost.transfer.bytes for each, cost in costs.items() if each.kind is kind]

    rows = sent(4, Kind.ROWS)
    assert sum(rows) == pytest.approx(sum(sent(1, Kind.ROWS)))
    assert rows == sorted(rows, reverse=True) == sent(4, Kind.GRADIENTS)[::-1]


def test_scaling_keeps_each_workers_samples_and_skips_what_does_not_fit():
    points = scaling(Simulator(replace(LARGE, workers=48)), trillion(WORKERS=48, micro_batches=2))
    assert [point.workers for point in points] == [32, 48]
    assert [p.samples_per_second * p.step_ms / 1000 / p.workers for p in points] == pytest.approx(
        [512, 512]
    )


def test_names_stay_text_in_the_plot():
    name = '<script>alert("x")</script> & co'
    svg = ElementTree.fromstring(scaling_svg(name, {name: [Point(1, 2, 500), Point(4, 2.5, 1600)]}))
    assert not [element for element in svg.iter() if "script" in element.tag]
    assert sum(name in (element.text or "") for element in svg.iter()) == 2


def test_a_program_with_no_table_is_only_dense_work():
    text = "pipeline p\ninput x : floats(8)\ninput y : float\nloss mse(linear(x, 1), y)"
    text = text.replace("loss mse(linear(x, 1), y)", "graph { z = linear(x, 1) }\nloss mse(z, y)")
    assert Simulator().predict(parse(text)).step_ms > 0


def test_eviction_bounds_a_dynamic_table():
    program = parse("""pipeline evicting
    input user : id
    input label : float
    table users (rows = dynamic, dim = 1024, evict_after = 5)
    graph { logit = linear(users[user], 1) }
    loss bce(logit, label)
    train { batch = 128, sparse = sgd() }""")
    memory = Simulator(Cluster(workers=1, skew=0)).predict(program).memory
    assert memory.host["tables"] == pytest.approx(5 * 128 * 4096, rel=0.01)
