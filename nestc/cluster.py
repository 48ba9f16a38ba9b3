"""The machines that a program is planned or simulated for, as a TOML file describes them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from nestc.figures import Limits, OneOf, checked_figures, read_figures, syntax_error

GB = 1e9
MAX_WORKERS = 1_000_000

DeviceKind = Literal["accelerator", "cpu"]


@dataclass(frozen=True)
class Cluster:
    """Rates are sustained ones, not peaks. The defaults are two hosts of four accelerators."""

    device: DeviceKind = "accelerator"
    workers: int = 8
    workers_per_host: int = 4

    compute_tflops: float = 50.0  # a worker's, on the dense model
    device_memory_gb: float = 80.0
    device_memory_gb_s: float = 1000.0
    launch_us: float = 20.0  # the host's time to launch one kernel or copy

    host_memory_gb: float = 1024.0  # shared by a host's workers, as are the next two
    host_memory_gb_s: float = 40.0  # for rows at random places
    disk_gb_s: float = 1.0  # for pages at random places
    key_ns: float = 10.0  # for the host to find a row of its own, or to deal or cluster an id
    bus_gb_s: float = 20.0  # between a worker and its host

    intra_host_gb_s: float = 100.0  # what one worker can send to those on its own host
    inter_host_gb_s: float = 3.0  # and to those on other hosts
    latency_us: float = 20.0  # of one round of a collective
    message_us: float = 2.0  # added for each peer in an all-to-all

    # Only a CPU worker pays these three, with the core that also computes.
    handoff_us: float = 150.0  # to run an operation on one of several threads
    socket_us: float = 400.0  # to send one message and receive one
    socket_gb_s: float = 1.2  # for the bytes that it sends, while it receives as many

    skew: float = 1.05  # the exponent of Zipf's law for ids; 0 is uniform
    list_fill: float = 1.0  # a list's mean length, as a share of its `max`


DEFAULT_CLUSTER = Cluster()
CPU_CLUSTER = Cluster(
    device="cpu",
    compute_tflops=0.1,
    device_memory_gb_s=18,
    launch_us=45,
    inter_host_gb_s=1.25,
    latency_us=50,
)
"""One core of a server for each worker, and 10 Gbit/s between hosts."""

_DEFAULTS = {cluster.device: cluster for cluster in (DEFAULT_CLUSTER, CPU_CLUSTER)}
_TIMES = "launch_us", "key_ns", "latency_us", "message_us", "handoff_us", "socket_us"
_LIMITS: Mapping[str, Limits | OneOf] = {
    **{field.name: Limits(1e-9, 1e12) for field in fields(Cluster)},
    "device": OneOf(tuple(_DEFAULTS)),
    "workers": Limits(1, MAX_WORKERS, whole=True),
    "workers_per_host": Limits(1, MAX_WORKERS, whole=True),
    "skew": Limits(0, 10),
    "list_fill": Limits(1e-6, 1),
    **dict.fromkeys(_TIMES, Limits(0, 1e12)),
}


def read_cluster(path: Path | None) -> Cluster:
    """Reads a cluster's TOML file. A key that it leaves out has the default for its `device`."""
    return cluster_of(read_stated(path))


def cluster_of(stated: Mapping[str, Any]) -> Cluster:
    return replace(_DEFAULTS[stated.get("device", DEFAULT_CLUSTER.device)], **stated)


def read_stated(path: Path | None) -> dict[str, Any]:
    """Only the keys that the file has."""
    if path is None:
        return {}
    text = read_figures(path)
    try:
        stated = tomllib.loads(text + "\n")  # so that an error on the last line has its number
    except (ValueError, RecursionError) as error:
        raise syntax_error(path, "TOML", text, error) from error
    return checked_figures(stated, _LIMITS, path)
