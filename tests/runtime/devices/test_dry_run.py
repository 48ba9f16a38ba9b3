"""One rank among 1,536, on torch's fake process group, which checks sizes but moves no data."""

import tracemalloc
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from nestc_runtime.devices import VirtualDevice
from nestc_runtime.distributed.network import Network
from nestc_runtime.training.engine.memory import Memory
from tests.support.ranks import build

ROWS_A_RANK, SAMPLES_A_RANK, TOKENS, DIM = 4000, 256, 8, 64
PROGRAM = f"""
pipeline dry_run
const RANKS = 1
input history : ids(max = {TOKENS})
input label   : float
table items (rows = RANKS * {ROWS_A_RANK}, dim = {DIM})
graph {{ logit = linear(sum(tanh(items[history])), 1) }}
loss bce(logit, label)
schedule {{ micro_batches = 4 }}
"""


class Echo:
    """The fake group, in a cluster where every peer sends this rank what this rank sends it."""

    def __init__(self):
        self._fake, self.sent = dist.group.WORLD, []

    def __getattr__(self, name):
        return getattr(self._fake, name)

    def alltoall_base(self, receive, send, *sizes_and_options):
        work = self._fake.alltoall_base(receive, send, *sizes_and_options)
        receive.copy_(send)
        self.sent.append(send.nbytes)
        return work

    def _allgather_base(self, whole, own, options):
        self.sent.append(own.nbytes)
        work = self._fake._allgather_base(whole, own, options)
        whole.view(-1, len(own)).copy_(own)
        return work

    def allreduce(self, tensors, options):
        self.sent.append(tensors[0].nbytes)
        return self._fake.allreduce(tensors, options)


@dataclass
class Cost:
    collectives: int  # a step
    sent: int  # bytes a step
    device: int  # bytes, in the plan's buffers
    host: int  # bytes at the peak, in Python's objects and numpy's arrays


def dry_run(ranks, monkeypatch):
    package, reserved = build(PROGRAM, RANKS=ranks), {}
    ids = torch.randperm(ranks * ROWS_A_RANK, generator=torch.Generator().manual_seed(0))
    history = ids[: SAMPLES_A_RANK * TOKENS].clone(), torch.full((SAMPLES_A_RANK,), TOKENS)
    batch = {"history": history, "label": torch.ones(SAMPLES_A_RANK)}

    def reserve(memory, name, size, reserve=Memory._reserve):
        reserved[memory, name] = size
        return reserve(memory, name, size)

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=ranks)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Network, "test", lambda _: None)  # an echo rightly fails it
            patch.setattr(
                "nestc_runtime.tables.memory.refuse_too_large", lambda *_: None
            )  # one host
            patch.setattr(Memory, "_reserve", reserve)
            group = Echo()
            with package.Trainer(0, VirtualDevice(kernels="host"), group=group) as trainer:
                short = sent_in(trainer, group, [batch] * 2)
                tracemalloc.start()
                long = sent_in(trainer, group, [batch] * 6)
                _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        dist.destroy_process_group()
    a_step = [(measure(long) - measure(short)) // 4 for measure in (len, sum)]
    return Cost(*a_step, sum(reserved.values()), peak)


def sent_in(trainer, group, batches):
    group.sent = []
    samples = [step.samples for step in trainer.train(batches)]
    assert samples == [SAMPLES_A_RANK * trainer.world_size] * len(batches)
    return group.sent


@pytest.mark.slow
def test_only_the_split_lists_grow_with_the_cluster(monkeypatch):
    small, large = (dry_run(ranks, monkeypatch) for ranks in (8, 1536))
    assert large.collectives == small.collectives > 0
    assert large.device <= 1.02 * small.device
    assert large.sent - small.sent <= 1536 * 64  # a few words for each peer; one row is 256 bytes
    assert large.host - small.host <= 1536 * 1024  # those, for every micro-batch in flight
