"""Which rank a process is, and which device it takes, however it was started."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from nestc_runtime.core.slurm import adopt_srun_variables
from nestc_runtime.devices import open_device
from nestc_runtime.devices.vendors import identity_of
from nestc_runtime.devices.virtual.driver import VirtualDriver
from nestc_runtime.distributed import groups
from nestc_runtime.distributed.groups import any_two_alike
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import NestWarning, StorageError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.tables.memory import refuse_too_large
from tests.support import reference
from tests.support.cluster import one_rank_among
from tests.support.ranks import build

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_NTASKS": "16", "SLURM_PROCID": "11"}
SRUN |= {"SLURM_LOCALID": "3", "SLURM_JOB_ID": "4242", "SLURM_STEP_ID": "0"}


def adopted(monkeypatch, variables):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(variables))
        adopt_srun_variables()
        return {name: value for name, value in os.environ.items() if name not in variables}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[03-05,07],spare1", "gpu03"),
        ("a1,b[2-3]", "a1"),
        ("rack[1,4]-n[08-09].lab", "rack1-n08.lab"),
        ("gpu03", "127.0.0.1"),
    ],
)
def test_a_task_of_srun_is_a_rank(monkeypatch, hosts, first):
    added = adopted(monkeypatch, SRUN | {"SLURM_STEP_NODELIST": hosts})
    port = added.pop("MASTER_PORT")
    assert added == {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3", "MASTER_ADDR": first}
    assert adopted(monkeypatch, SRUN | {"SLURM_PROCID": "0"})["MASTER_PORT"] == port
    assert adopted(monkeypatch, SRUN | {"SLURM_STEP_ID": "1"})["MASTER_PORT"] != port


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"RANK": "90", "WORLD_SIZE": "128"},
    ],
    ids=["a batch script", "one task", "srun torchrun"],
)
def test_other_processes_of_a_slurm_job_are_left_alone(monkeypatch, variables):
    assert adopted(monkeypatch, variables) == {}


@pytest.fixture
def gpu(monkeypatch):
    """The only one that this rank sees, with 80 GB free."""
    driver, card = VirtualDriver(), SimpleNamespace(uuid="GPU-0")
    vars(driver).update(is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0)
    vars(driver).update(get_device_properties=lambda _: card, mem_get_info=lambda _: (80e9, 80e9))
    monkeypatch.setattr(torch, "cuda", driver)
    monkeypatch.setattr(torch, "get_device_module", lambda _: driver)
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("LOCAL_RANK", "5")
    return card


@pytest.mark.parametrize(("shared", "backend"), [(False, "nccl"), (True, "gloo")])
def test_ranks_on_one_gpu_exchange_over_gloo(gpu, monkeypatch, recwarn, shared, backend):
    with one_rank_among(8, monkeypatch) as cluster:
        monkeypatch.setattr(groups, "any_two_alike", lambda *_: shared)
        device = open_device("auto", seed=0)
        Network.join(device).close()
    assert (device.location, device.backend) == (torch.device("cuda", 0), backend)
    assert [(group.backend, group.is_meshed) for group in cluster.groups] == [(backend, shared)]
    assert [each.category for each in recwarn] == [NestWarning] * shared


def test_all_ranks_hear_whether_any_two_share_a_device():
    store, timeout = dist.HashStore(), timedelta(seconds=30)
    for cards, shared in (("abcd", False), ("abcb", True), ("abcd", False)):
        with ThreadPoolExecutor(4) as pool:
            heard = [pool.submit(any_two_alike, store, n, 4, cards[n], timeout) for n in range(4)]
        assert [each.result() for each in heard] == [shared] * 4


def test_memory_is_pooled_by_the_card_and_not_by_its_number(gpu, monkeypatch):
    text = reference.program().replace("dim =", "store = device, dim =", 1)
    package = LoadedPackage.of(build(text), "host")
    (group,) = [group for group in package.spec.groups if group.store == "device"]
    location, reports = torch.device("cuda", 0), []
    network = SimpleNamespace(rank=0, all_gather_text=lambda own: reports.append(own) or reports)

    def add_rank(card):
        gpu.uuid = card
        monkeypatch.setattr("nestc_runtime.tables.memory.row_bytes", lambda _: 1000)
        refuse_too_large([group], [30_000_000], network, location)
        return identity_of(location)

    assert len({add_rank(f"GPU-{rank}") for rank in range(8)}) == 8
    add_rank("GPU-7")
    with pytest.raises(StorageError, match=r"need 90.0 GB of the memory of cuda:0 on"):
        add_rank("GPU-7")
