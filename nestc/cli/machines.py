"""Compiles a program for the ranks and the device that a command is about to run on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nestc.cli.output import torchrun_rank
from nestc.cluster import Cluster, DeviceKind, cluster_of, read_stated

if TYPE_CHECKING:
    from nestc.compiler import Package
    from nestc_dsl import Program

Packages = Mapping[DeviceKind, "Package"]


def kind_of(device: str) -> DeviceKind:
    return "cpu" if device == "cpu" else "accelerator"


def job_clusters(path: Path | None, local_ranks: int, device: str) -> dict[DeviceKind, Cluster]:
    """The job's ranks and device, with any other figures from the file.

    Only a rank, which has imported torch, can tell what `auto` is. So that gives both kinds.
    Nothing here differs between the ranks of a job, so all come to one plan.
    """
    workers, hosts = local_ranks, 1
    if torchrun_rank() is not None:
        workers = _count("WORLD_SIZE") or 1
        hosts = _count("GROUP_WORLD_SIZE") or _count("SLURM_STEP_NUM_NODES") or workers
    stated = {"workers_per_host": -(-workers // hosts), **read_stated(path), "workers": workers}
    kinds: list[DeviceKind] = ["accelerator", "cpu"] if device == "auto" else [kind_of(device)]
    return {kind: cluster_of(stated | {"device": kind}) for kind in kinds}


def compile_for(
    clusters: Mapping[DeviceKind, Cluster], program: "Program", plan: Path | None = None
) -> Packages:
    from nestc.compiler import compile_program

    return {kind: compile_program(program, plan, cluster) for kind, cluster in clusters.items()}


def _count(variable: str) -> int:
    """0 unless it is a number. The ranks refuse a wrong WORLD_SIZE when they meet."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
