"""The commands plan for the machines that they are told of, or that they run on."""

from pathlib import Path

import pytest

from nestc.cli.machines import job_clusters
from nestc.cluster import CPU_CLUSTER
from nestc_runtime.data import generated

LAUNCHERS = "RANK WORLD_SIZE GROUP_WORLD_SIZE SLURM_STEP_NUM_NODES"


def test_compile_shows_the_step_beside_the_unpipelined_one(nestc, unscheduled):
    Path("slow.toml").write_text("inter_host_gb_s = 1e-4\ncompute_tflops = 1e-7")
    report = nestc("compile tiny.nest -o build --cluster slow.toml --json").json
    simulate = "simulate tiny.nest --cluster slow.toml --json"
    way = "--set shard={shard} --set send={send}".format(**report["tables"]["users"])
    plain = nestc(f"{simulate} {way} --set lookahead=0 --set micro_batches=1").json
    assert report["step_ms"] == pytest.approx(nestc(simulate).json["step_ms"])
    assert report["step_ms"] < report["unpipelined_step_ms"] == pytest.approx(plain["step_ms"])
    shown = f"{report['step_ms']:,.2f} ms a step, against {plain['step_ms']:,.2f} ms unpipelined"
    assert shown in nestc("compile tiny.nest -o build --cluster slow.toml").out


@pytest.mark.slow
def test_a_run_plans_for_its_cpu_and_resumes_under_another_plan(
    nestc_here, unscheduled, monkeypatch
):
    monkeypatch.setattr(generated, "TRAINING_STEPS", 4)
    first = nestc_here("train tiny.nest --checkpoint run --json").json
    assert (first["device"], first["schedule"]["lookahead"]) == ("cpu", 0)
    Path("disk.toml").write_text("disk_gb_s = 1e-3")
    other = "--set store=disk --cluster disk.toml"
    resumed = nestc_here(f"train tiny.nest --checkpoint run --epochs 2 {other} --json").json
    assert (resumed["resumed_at"], resumed["schedule"]["lookahead"]) == (4, 1)
    whole = nestc_here("train tiny.nest --epochs 2 --json").json
    assert resumed["loss"] == pytest.approx(whole["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("variables", "local_ranks", "workers", "per_host"),
    [
        ({}, 3, 3, 3),
        ({"RANK": 0, "WORLD_SIZE": 7, "GROUP_WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 4}, 1, 7, 4),
        ({"RANK": 6, "WORLD_SIZE": 7, "GROUP_WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 3}, 1, 7, 4),
        ({"RANK": 1, "WORLD_SIZE": 8, "SLURM_STEP_NUM_NODES": 4}, 1, 8, 2),
        ({"RANK": 1, "WORLD_SIZE": 2}, 1, 2, 1),
    ],
    ids=["--ranks", "torchrun's fuller host", "its other host", "srun", "hosts unknown"],
)
def test_every_rank_of_a_job_sees_one_cluster(
    monkeypatch, variables, local_ranks, workers, per_host
):
    for name in LAUNCHERS.split():
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    clusters = job_clusters(None, local_ranks, "auto")
    assert {(x.workers, x.workers_per_host) for x in clusters.values()} == {(workers, per_host)}
    assert [x.device for x in clusters.values()] == list(clusters) == ["accelerator", "cpu"]


def test_a_file_gives_a_job_its_speeds_but_not_its_ranks_or_device():
    Path("big.toml").write_text("workers = 64\nworkers_per_host = 1\ninter_host_gb_s = 0.5")
    (cluster,) = job_clusters(Path("big.toml"), 2, "cpu").values()
    assert (cluster.workers, cluster.workers_per_host, cluster.inter_host_gb_s) == (2, 1, 0.5)
    assert (cluster.device, cluster.compute_tflops) == ("cpu", CPU_CLUSTER.compute_tflops)
