"""One rank among 8 and one among 1,536, in a cluster whose peers echo what they are sent."""

import tracemalloc
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from nestc_runtime.checkpoints import parts, saving
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.votes import Votes
from nestc_runtime.training.engine.memory import Memory
from tests.support.cluster import one_rank_among
from tests.support.ranks import build

SIZES = 8, 1536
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


def trainer_of(sharing, **settings):
    """For a table that fills that many ranks."""
    package = build(PROGRAM, RANKS=sharing, **settings)
    return package.Trainer(0, VirtualDevice(kernels="host"))


def calls_in(trainer, cluster, steps):
    rows = trainer.spec.groups[0].tables[0].rows
    ids = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    history = ids[: SAMPLES_A_RANK * TOKENS].clone(), torch.full((SAMPLES_A_RANK,), TOKENS)
    batches = [{"history": history, "label": torch.ones(SAMPLES_A_RANK)}] * steps
    cluster.calls.clear()
    samples = [step.samples for step in trainer.train(batches)]
    assert samples == [SAMPLES_A_RANK * trainer.world_size] * steps
    return list(cluster.calls)


@dataclass
class Cost:
    collectives: int  # a step
    sent: int  # bytes a step
    device: int  # bytes, in the plan's buffers
    host: int  # bytes at the peak, in Python's objects and numpy's arrays


def cost_of_a_step(ranks, monkeypatch):
    reserved = {}

    def reserve(memory, name, size, reserve=Memory._reserve):
        reserved[memory, name] = size
        return reserve(memory, name, size)

    with one_rank_among(ranks, monkeypatch) as cluster, monkeypatch.context() as patch:
        patch.setattr(Memory, "_reserve", reserve)
        with trainer_of(ranks) as trainer:
            short = [call.nbytes for call in calls_in(trainer, cluster, 2)]
            tracemalloc.start()
            try:
                long = [call.nbytes for call in calls_in(trainer, cluster, 6)]
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
    a_step = [(measure(long) - measure(short)) // 4 for measure in (len, sum)]
    return Cost(*a_step, sum(reserved.values()), peak)


@pytest.mark.slow
def test_only_the_split_lists_grow_with_the_cluster(monkeypatch):
    small, large = (cost_of_a_step(ranks, monkeypatch) for ranks in SIZES)
    assert large.collectives == small.collectives > 0
    assert large.device <= 1.02 * small.device
    assert large.sent - small.sent <= 1536 * 64  # a few words for each peer; one row is 256 bytes
    assert large.host - small.host <= 1536 * 1024  # those, for every micro-batch in flight


@pytest.mark.parametrize("ranks", SIZES)
def test_a_vote_takes_at_most_three_sockets_and_nine_transfers(ranks, monkeypatch):
    for rank in (0, 1, 5, ranks // 2 + 1, ranks - 1):
        with one_rank_among(ranks, monkeypatch, rank) as cluster:
            votes = Votes(Network.join())
            cluster.calls.clear()
            votes.after_step(save_is_due=True)
        assert [group.is_meshed for group in cluster.groups] == [False]
        assert 1 <= len({peer for call in cluster.calls for peer in call.peers}) <= 3
        assert len(cluster.calls) <= 9


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [16, 1536])
def test_with_groups_a_rank_exchanges_only_with_its_copy_and_its_replicas(ranks, monkeypatch):
    # An echo adds the padding of one share to the gradients of another, so it must not be poison.
    monkeypatch.setattr(VirtualDevice, "recycle", lambda _, memory: memory.zero_())
    settings = {"groups": ranks // 8, "shard": "rows", "early_rows": "true"}
    with one_rank_among(ranks, monkeypatch, 13) as cluster, trainer_of(8, **settings) as trainer:
        peers = Counter(call.peers for call in calls_in(trainer, cluster, 2))
    copy, replicas = tuple(range(8, 16)), tuple(range(5, ranks, 8))
    assert set(peers) == {(), copy, replicas}
    assert peers[replicas] == 2 * 4, "a step agrees on its rows in two, and adds them up in two"


def checkpoint_costs(ranks, folder, monkeypatch):
    """Rank 0's collectives in a save and a load, and the parts that it opens."""
    opened, together = [], saving.together

    def with_peers(network, failing, work):
        """The others' parts hold rank 0's rows too, so reading one would only be a waste."""
        own = together(network, failing, work)[0]
        written = [own]
        for rank in range(1, ranks):
            written.append([])
            for part in (part for part in own if part["rows"]):
                file = part["file"].replace("rank-0", f"rank-{rank}")
                (folder / file).hardlink_to(folder / part["file"])
                written[-1].append(part | {"file": file})
        return written

    def noting(read):
        return lambda folder, part, *kind: opened.append(part.file) or read(folder, part, *kind)

    with one_rank_among(ranks, monkeypatch, 0) as cluster, monkeypatch.context() as patch:
        patch.setattr(saving, "together", with_peers)
        for name in ("check_content", "read_part"):
            patch.setattr(parts, name, noting(getattr(parts, name)))
        with trainer_of(ranks) as trainer:
            trainer.save(folder)
            trainer.load(folder)
    assert len(list(folder.glob("*/rank-*"))) == ranks
    assert not any(call.peers for call in cluster.calls), "all are true collectives"
    return len(cluster.calls), [Path(file).name for file in opened]


@pytest.mark.slow
def test_a_checkpoint_costs_a_rank_the_same_collectives_and_files(tmp_path, monkeypatch):
    small, large = (checkpoint_costs(n, tmp_path / str(n), monkeypatch) for n in SIZES)
    assert small == large
    assert len(set(large[1])) == 2, "its own rows, and the dense weights"
