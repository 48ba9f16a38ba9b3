"""Tables on disk, and tables for which there is no room."""

import errno
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import StorageError
from nestc_runtime.tables import memory, shard
from tests.support import reference
from tests.support.ranks import build, on_ranks, outcomes_on_ranks
from tests.support.stored_tables import PROGRAM, batch_of, rows_of, stored, train

GB = 10**9


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_table_on_disk_trains_to_the_same_bits(ranks, disk):
    batches = reference.shares(reference.global_batches(6), ranks)

    def run(trainer):
        train(trainer, batches[trainer.rank])
        return reference.state_of(trainer)

    text = reference.program("rowwise_adagrad")
    in_memory, on_disk = (
        on_ranks(build(each), ranks, run, device=lambda: VirtualDevice(0, kernels="host"))[0]
        for each in (text, text.replace("init =", "store = disk, init ="))
    )
    torch.testing.assert_close(on_disk, in_memory, rtol=0, atol=0)
    assert not list(disk.iterdir())


def test_a_row_beyond_2_to_the_31_values_is_read_and_updated(tmp_path):
    if shutil.disk_usage(tmp_path).free < 6 * GB:
        pytest.skip("the table reserves 4.4 GB of disk")

    def trained(table):
        text = PROGRAM.format(table=f"{table}, dim = 64, dtype = bf16, init = normal(std = 0.1)")
        with build(text, sparse="sgd(lr = 0.1)").Trainer(device="cpu") as trainer:
            before = rows_of(trainer, 0, 2**25 - 1, 2**25)
            train(trainer, [batch_of(2**25)] * 2)
            return before, rows_of(trainer, 0, 2**25 - 1, 2**25)

    before, after = trained("rows = 2**25 + 1, store = disk")
    assert (before != after).any(1).tolist() == [False, False, True]
    assert torch.equal(after, trained("rows = dynamic")[1])


def test_closing_gives_the_disk_back(disk):
    def mapped():
        return [each for each in psutil.Process().memory_maps() if str(disk) in each.path]

    with stored("rows = 100, store = disk").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of(1)])
        assert mapped()
    assert not mapped()


def test_a_table_larger_than_the_disk_is_refused(disk, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * GB))
    refusal = f"cannot keep table `t` in {disk}: that needs 3.6 GB, but 2.0 GB is free"
    with pytest.raises(StorageError, match=refusal):
        stored("rows = 1e8, store = disk").Trainer(device="cpu")


def test_a_disk_that_fills_up_stops_a_growing_table(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with stored("rows = dynamic, store = disk").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of(1)])
        monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
        with pytest.raises(StorageError, match=r"cannot keep table `t` in .*: No space left"):
            train(trainer, [batch_of(*range(100))])


def test_a_folder_that_cannot_be_made_is_named(disk):
    disk.write_text("a file")
    with pytest.raises(StorageError, match=f"in {disk}: File exists\nhelp: set NESTC_DISK"):
        stored("rows = 9, store = disk").Trainer(device="cpu")


def test_tables_larger_than_any_memory_are_refused():
    with pytest.raises(StorageError, match=r"need 32.0 TB of the memory of .*, but .*B is avail"):
        stored("rows = 1e12").Trainer(device="cpu")


def test_the_ranks_of_a_host_count_together_and_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * 10**6))
    monkeypatch.delattr(shard.Shard, "__init__")
    for outcome in outcomes_on_ranks(stored("rows = 1e6"), 2, lambda trainer: None):
        with pytest.raises(StorageError, match=r"need 32.0 MB of .* but 20.0 MB is available"):
            outcome.result()


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/rank",
            {
                "job/rank/memory.max": "max",
                "job/memory.max": "9000",
                "job/memory.current": "5000",
                "job/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000",
            },
        ),
        (
            "5:cpu,cpuacct:/outside\n4:memory:/outside",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "5000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 3000",
            },
        ),
    ],
    ids=["version 2", "version 1 in a container"],
)
def test_a_cgroup_limits_the_memory(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.available_memory() == 7000
