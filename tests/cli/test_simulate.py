import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from nestc.cli import study
from nestc_dsl import load, parse
from nestc_runtime.data import generated
from nestc_runtime.job.tasks import Probe, Survey, Timing
from nestc_runtime.plan.timeline.chrome import read_trace

PLAIN = "--set lookahead=0 --set micro_batches=1"


@pytest.fixture
def costs():
    Path("costs.json").write_text('{"retrieve": 30, "rows": 8, "dense": 40, "gradients": 8}')
    return "costs.json"


@pytest.fixture
def slow_link():
    Path("slow.toml").write_text(
        "workers = 2\nworkers_per_host = 1\ninter_host_gb_s = 1e-6\ncompute_tflops = 1e-7\n"
    )
    return "slow.toml"


def test_costs_give_a_step_and_its_trace(nestc, costs):
    report = nestc(f"simulate tiny.nest --costs {costs} {PLAIN} --trace t.json --json").json
    assert (report["step_ms"], report["limit"]) == (pytest.approx(86), "compute")
    assert report["exposed_lookup_ms"] == pytest.approx(30)
    assert not read_trace("t.json").measured


def test_a_plan_file_is_simulated_as_its_program_is(nestc, costs):
    nestc("compile tiny.nest -o build --set micro_batches=4 --set early_rows=false")
    assert "44.00 ms a step" in nestc(f"simulate build/tiny/schedule.plan --costs {costs}").out
    plan = Path("build/tiny/schedule.plan")
    plan.write_text("".join(x for x in plan.open() if not x.startswith("wait dense.0")))
    refuted = nestc(f"simulate tiny.nest --plan {plan} --costs {costs} --json")
    assert (refuted.status, refuted.json["proved"]) == (1, False)


def test_a_cost_that_the_schedule_does_not_spend_is_pointed_out(nestc):
    result = nestc(f'simulate tiny.nest --costs {{"sync":5,"dense":1}} {PLAIN}')
    assert "no `sync`" in result.err and "1.00 ms a step" in result.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"dens": 1}', "unknown key `dens`\nhelp: did you mean `dense`?"),
        ('{"rows": -1}', "`rows` must be a number from 0"),
        ('{"rows": "3"}', "`rows` must be a number from 0"),
        ('{"rows": NaN}', "`rows` must be a number from 0"),
        ('{"rows": {"ms": 1}}', "`rows` must be a number from 0"),
        ('{"rows": 1, "rows": 2}', "`rows` is given 2 times"),
        ('{\n"rows": 3ms\n}', '"rows": 3ms'),
        ("[1]", "must be a JSON object"),
        ("", "is not JSON"),
    ],
)
def test_wrong_costs_name_the_key(nestc, text, message):
    Path("wrong.json").write_text(text)
    result = nestc("simulate tiny.nest --costs wrong.json")
    assert result.status == 1 and message in result.err


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--costs costs.json --cluster slow.toml", 2, "cannot go with --cluster"),
        ("--workers 0", 2, "--workers"),
        ("--ranks 2", 2, "see --workers"),
        ("--data none.csv", 1, "none.csv"),
        ("--plot tiny.nest", 1, "this command reads it"),
        ("--trace .", 1, "it is a folder"),
        ("--trace tiny.nest/t.json", 1, "is not a folder"),
    ],
)
def test_wrong_options(nestc, costs, slow_link, options, status, message):
    result = nestc(f"simulate tiny.nest {options}")
    assert result.status == status and message in result.err


def test_a_cluster_gives_the_limit_memory_and_scaling(nestc, slow_link):
    report = nestc(f"simulate tiny.nest --cluster {slow_link} --workers 4 --plot s.svg --json").json
    assert (report["workers"], report["limit"]) == (4, "network")
    assert report["memory"]["device_gb"] > 0 and report["memory"]["host_gb"] > 0
    assert [point["workers"] for point in report["scaling"]] == [1, 2, 4]
    assert report["scaling"][-1]["step_ms"] == report["step_ms"]
    assert len(ElementTree.parse("s.svg").findall("{*}polyline")) == 2


def test_an_empty_cluster_file_is_pointed_out(nestc):
    Path("empty.toml").touch()
    result = nestc("simulate tiny.nest --cluster empty.toml --workers 2")
    assert result.status == 0 and "empty.toml gives no speeds or sizes" in result.err


def test_data_with_fewer_keys_sends_less(nestc_here, slow_link):
    def network_ms(keys):
        ids = np.random.default_rng(0).integers(keys, size=(256, 3))
        rows = [f"{user},{a} {b},1" for user, a, b in ids]
        Path("ids.csv").write_text("\n".join(["user,seen,click", *rows]))
        options = "--set shard=rows --set send=rows --set DIM=64 --json"
        result = nestc_here(f"simulate tiny.nest --cluster {slow_link} --data ids.csv {options}")
        return result.json["busy_ms"]["network"]

    # Half of the 16 more rows are the other worker's: 256 bytes each way, at a byte a millisecond.
    assert network_ms(20) - network_ms(4) == pytest.approx(8 * 2 * 256, rel=0.05)


@pytest.mark.slow
def test_the_tuned_block_gives_the_step_that_it_promises(nestc, slow_link, program, unscheduled):
    tuned = nestc(f"tune tiny.nest --cluster {slow_link} --set lookahead=2 --json").json
    assert {each["lookahead"] for each in tuned["candidates"]} == {"2"}
    assert tuned["step_ms"] <= 1.005 * min(each["step_ms"] for each in tuned["candidates"])
    assert tuned["step_ms"] <= 1.005 * tuned["step_ms_before"]
    program.write_text(f"{unscheduled}\n{tuned['block']}\n")
    again = nestc(f"simulate tiny.nest --cluster {slow_link} --json").json
    assert again["step_ms"] == tuned["step_ms"]


def test_tuning_keeps_the_programs_staleness(nestc, program, unscheduled):
    text = unscheduled
    program.write_text(text + "schedule { staleness = 1 }")
    printed = nestc("tune tiny.nest --workers 1 --set micro_batches=1 --set lookahead=1").out
    assert parse(text + printed).schedule.staleness == load(program).schedule.staleness == 1


def test_tuning_what_cannot_fit_says_so(nestc):
    Path("small.toml").write_text("workers = 1\nhost_memory_gb = 1e-9")
    result = nestc("tune tiny.nest --cluster small.toml --set micro_batches=1 --set lookahead=1")
    assert result.status == 1 and "does not fit" in result.err


@pytest.mark.slow
def test_calibrating_predicts_for_the_ranks_that_ran(nestc_here):
    result = nestc_here("simulate tiny.nest --calibrate --json")
    assert "ms a step on 1 rank" in result.err and "generated data" in result.err
    assert result.json["workers"] == 1 and "network" not in result.json["busy_ms"]


@pytest.mark.parametrize(("step_ms", "warns"), [(12.0, False), (9.0, False), (14, True), (7, True)])
def test_a_calibration_that_misses_its_own_step_warns(nestc, monkeypatch, step_ms, warns):
    """The operations take 10 ms in all, on one core."""
    timings = [Timing(samples, step_ms, {"dense": 10}, other_ms=0) for samples in (64, 16)]
    report = {
        "device": "cpu",
        "survey": Survey(64, {}, {}),
        "probe": Probe(1, True, None, None, timings),
    }
    monkeypatch.setattr(study, "run_job", lambda *_: report)
    warnings = nestc("tune tiny.nest --calibrate --json").json["warnings"]
    assert len(warnings) == warns
    assert all(f"10.0 ms for the step that it measured at {step_ms:.1f} ms" in x for x in warnings)


def test_train_writes_its_trace_and_summary(nestc_here, monkeypatch):
    monkeypatch.setattr(generated, "TRAINING_STEPS", 4)
    report = nestc_here("train tiny.nest --epochs 2 --trace runs/t.json --json").json
    assert read_trace("runs/t.json").batches == list(range(8))
    assert json.loads(Path("runs/t.json").read_text())["otherData"]["summary"] == report["trace"]
    assert "exposed exchange" in nestc_here("train tiny.nest --trace t.json").out
