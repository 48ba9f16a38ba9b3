"""How long a collective takes. A host's workers have consecutive ranks."""

import math
from dataclasses import dataclass
from typing import Self

from nestc.cluster import GB, Cluster


@dataclass(frozen=True)
class Transfer:
    bytes: float = 0  # that one worker sends
    ms: float = 0
    messages: float = 0  # that one worker sends

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.bytes + other.bytes, self.ms + other.ms, self.messages + other.messages
        )


@dataclass(frozen=True)
class Peers:
    """The workers of one collective: `count` of them, with ranks `stride` apart."""

    count: int
    stride: int = 1

    def on_a_host(self, cluster: Cluster) -> int:
        return min(self.count, max(cluster.workers_per_host // self.stride, 1))


def all_to_all(size: float, peers: Peers, cluster: Cluster) -> Transfer:
    """Each worker has `size` bytes, split evenly over all of them. Both links work at once."""
    if peers.count == 1:
        return Transfer()
    near, each = peers.on_a_host(cluster), size / peers.count
    inside = moving(each * (near - 1), cluster.intra_host_gb_s)
    between = moving(each * (peers.count - near), cluster.inter_host_gb_s)
    starting = (cluster.latency_us + cluster.message_us * (peers.count - 1)) / 1000
    return Transfer(size - each, starting + max(inside, between), peers.count - 1)


def all_reduce(size: float, peers: Peers, cluster: Cluster) -> Transfer:
    """Reduce-scatter inside each host, all-reduce of those parts between hosts, then gather."""
    near = peers.on_a_host(cluster)
    hosts = math.ceil(peers.count / near)
    inside, between = 2 * size * (1 - 1 / near), 2 * size / near * (1 - 1 / hosts)
    rounds = 2 * math.ceil(math.log2(peers.count))
    ms = moving(inside, cluster.intra_host_gb_s) + moving(between, cluster.inter_host_gb_s)
    return Transfer(inside + between, rounds * cluster.latency_us / 1000 + ms, rounds)


def moving(size: float, gb_s: float) -> float:
    """Milliseconds for that many bytes."""
    return 1000 * size / (gb_s * GB)
