"""What NCCL does and gloo does not, played by stand-ins: blocking shutdowns and silent waits."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from nestc_runtime.devices.virtual.driver import ClockedEvent
from nestc_runtime.distributed import groups, lost_ranks
from nestc_runtime.errors import NetworkError
from tests.support import reference
from tests.support.cluster import Echo, one_rank_among
from tests.support.devices import Threaded
from tests.support.ranks import build

BATCHES = reference.global_batches(6)


@pytest.fixture(scope="module")
def package():
    return build(reference.program(), micro_batches=2, shard="rows")


@pytest.fixture
def cluster(monkeypatch):
    with one_rank_among(2, monkeypatch, rank=0) as cluster:
        yield cluster


def test_an_ordinary_close_destroys_the_group(package, cluster):
    with package.Trainer(device=Threaded()) as trainer:
        list(trainer.train(BATCHES))
    assert (cluster.destroyed, cluster.aborted) == (cluster.groups, [])


def test_after_a_ranks_own_exception_nothing_waits_for_the_others(cluster, monkeypatch):
    """Neither a collective that the peer never joins, nor an abort that blocks, hides the error."""
    package = build(reference.program(), micro_batches=2, store="memory")  # so streams have threads
    released = threading.Event()
    monkeypatch.setattr(groups, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(groups, "_abort", lambda g: (cluster.aborted.append(g), released.wait(60)))
    device = Threaded()
    with pytest.raises(KeyError, match="oops"), package.Trainer(device=device) as trainer:
        for _ in trainer.train(BATCHES):
            for stream in device._streams.values():
                stream.run(lambda: released.wait(60))
            raise KeyError("oops")
    assert (cluster.destroyed, cluster.aborted) == ([], cluster.groups)
    assert "nestc-shutdown" in {thread.name for thread in threading.enumerate()}
    released.set()


def test_a_close_in_a_finally_clause_and_the_exit_abort_too(package, cluster):
    trainer = package.Trainer(device=Threaded())
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            trainer.close()
    groups._leave_default_group(groups.os.getpid())
    assert (cluster.destroyed, cluster.aborted) == ([], [*cluster.groups, dist.group.WORLD])


@pytest.mark.parametrize(
    "words",
    [
        "Error while creating shared memory segment /dev/shm/nccl-3fQ1",
        "socketPollConnect: connect to 10.0.0.2<4242> timed out",
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1b000",
    ],
)
def test_an_error_of_the_library_keeps_its_words(package, cluster, monkeypatch, words):
    def fail(*_):
        raise dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:77\nLast error:\n{words}")

    monkeypatch.setattr(Echo, "_allgather_base", fail)
    with pytest.raises(NetworkError, match=r"^nccl failed on rank 0: NCCL error") as raised:
        package.Trainer(device=Threaded())
    assert words in str(raised.value)
    assert "was lost" not in str(raised.value)


def test_a_collective_that_never_completes_names_the_stalled_rank(package, cluster, monkeypatch):
    """The host hangs in its wait for the device, until the abort ends the collective's kernel."""
    stalled, aborted = threading.Event(), threading.Event()
    synchronize, healthy_work = ClockedEvent.synchronize, cluster.work

    def work(kind):
        if kind == "all-reduce" and len(yielded) == 2:
            stalled.set()
            return SimpleNamespace(wait=lambda: None, is_completed=aborted.is_set)
        return healthy_work(kind)

    def wait(event):
        assert not stalled.is_set() or aborted.wait(60)
        synchronize(event)

    yielded, cluster.work = [], work
    monkeypatch.setattr(ClockedEvent, "synchronize", wait)
    monkeypatch.setattr(groups, "_abort", lambda _: aborted.set())
    monkeypatch.setattr(lost_ranks, "ROLL_CALL_SECONDS", 0.1)
    with package.Trainer(device=Threaded(), timeout=0.2) as trainer:
        assert cluster.groups[0].timeout > timedelta(seconds=30), "torch's watchdog comes later"
        with pytest.raises(NetworkError, match=r"^rank 1 did not answer within 0.2 s"):
            yielded.extend(trainer.train(BATCHES * 2))
    assert len(yielded) <= 3, "no step is yielded from the aborted collective"


def test_torchs_watchdog_is_put_off_in_a_group_of_the_users(package, cluster, monkeypatch):
    timeouts = []
    monkeypatch.setattr(dist, "ProcessGroup", Echo)
    monkeypatch.setattr(groups.internals, "set_group_timeout", lambda t, _: timeouts.append(t))
    package.Trainer(device=Threaded(), group=cluster.new_group(), timeout=3600).close()
    assert timeouts == [timedelta(seconds=3600) + groups.WATCHDOG_MARGIN]
    assert cluster.destroyed == cluster.aborted == []
