"""One rank of a cluster of any size, on torch's fake process group, which moves no data."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from nestc_runtime.core import internals
from nestc_runtime.distributed import groups
from nestc_runtime.distributed.network import Network


class Call(NamedTuple):
    kind: str
    peers: tuple[int, ...]  # those that NCCL or gloo would post a transfer to, one by one
    nbytes: int


class Echo:
    """A group in which every peer sends this rank what this rank sends it. It notes each call."""

    def __init__(self, cluster, ranks, backend, timeout):
        self._cluster, self._ranks = cluster, tuple(ranks)  # which all its `Call`s share
        self.backend, self.timeout = backend, timeout
        self.is_meshed = backend == "gloo" and "TORCH_GLOO_LAZY_INIT" not in os.environ

    def rank(self):
        return self._ranks.index(dist.get_rank())

    def size(self):
        return len(self._ranks)

    def alltoall_base(self, receive, send, incoming, outgoing, options):
        assert len(incoming) == len(outgoing) == self.size()
        assert (sum(incoming), sum(outgoing)) == (len(receive), len(send))
        receive.copy_(send)
        return self._note("all-to-all", self._ranks, send)

    def _allgather_base(self, whole, own, options):
        whole.view(self.size(), len(own)).copy_(own)
        return self._note("all-gather", (), own)

    def allreduce(self, tensors, options):
        return self._note("all-reduce", (), tensors[0])

    def send(self, tensors, peer, tag):
        return self._note("send", [peer], tensors[0])

    def recv(self, tensors, peer, tag):
        tensors[0].zero_()
        return self._note("recv", [peer], tensors[0])

    def _note(self, kind, peers, tensor):
        self._cluster.calls.append(Call(kind, tuple(peers), tensor.nbytes))
        return self._cluster.work(kind)


class Cluster:
    def __init__(self):
        self.store = dist.HashStore()
        self.calls, self.groups, self.destroyed, self.aborted = [], [], [], []

    def work(self, kind):
        return SimpleNamespace(wait=lambda *_: None, is_completed=lambda: True)

    def new_group(self, ranks=None, timeout=None, backend=None, **_):
        ranks = ranks or range(dist.get_world_size())
        if dist.get_rank() not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        self.groups.append(Echo(self, ranks, backend, timeout))
        return self.groups[-1]


@contextmanager
def one_rank_among(ranks, monkeypatch, rank=5):
    """Inside, every group that nestc makes is an `Echo`."""
    cluster = Cluster()
    dist.init_process_group("fake", store=cluster.store, rank=rank, world_size=ranks)
    try:
        with monkeypatch.context() as patch:
            for module in (dist, distributed_c10d):
                patch.setattr(module, "new_group", cluster.new_group)
            patch.setattr(dist, "destroy_process_group", cluster.destroyed.append)
            patch.setattr(internals, "abort_process_group", cluster.aborted.append)
            patch.setattr(internals, "store_of_group", lambda _: cluster.store)
            patch.setattr(groups, "any_two_alike", lambda *_: False)
            patch.setattr(Network, "test", lambda *_: None)  # an echo rightly fails it
            patch.setattr("nestc_runtime.tables.memory._free_on_host", lambda: 2**62)  # one host
            yield cluster
    finally:
        dist.destroy_process_group()
