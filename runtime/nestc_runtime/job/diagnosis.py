"""What `nestc doctor` runs on each rank. A failed check is a finding, with advice."""

import json
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import islice
from typing import cast

import torch
import torch.distributed as dist

from nestc_runtime.core.jit import cache_folder
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices import Accelerator, Device, open_device
from nestc_runtime.devices.vendors import VENDORS
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import DeviceError, NestError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.rank import Rank
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.probes import probes
from nestc_runtime.training.trainer import Trainer

STEPS = 4
TOLERANCE = 1e-4
_TIMEOUT = 120.0
_EXCHANGED_FLOATS = 1 << 22
_ADVICE = {
    "device": "choose another with --device",
    "collectives": "name the interface that reaches the other ranks in GLOO_SOCKET_IFNAME, "
    "NCCL_SOCKET_IFNAME or HCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO says more",
    "kernels": "install the Triton that this torch was built with (triton-ascend for an NPU), "
    "and a C compiler, which Triton needs",
    "training": "turn off TF32 if you have turned it on; otherwise this is a fault in nestc",
}


def diagnose(rank: Rank, name: str) -> Report:
    patient = _Patient(rank, name)
    checks = [_on_every_rank(rank, "device", patient.open)]
    if checks[0]["ok"]:
        checks.append(_on_every_rank(rank, "collectives", patient.collectives))
        checks.append(_on_every_rank(rank, "kernels", patient.kernels))
    if all(check["ok"] for check in checks):
        checks.append(_on_every_rank(rank, "training", patient.training))
    found = list(_devices())
    return {
        "ranks": rank.network.size,
        "devices": found,
        "checks": checks,
        "advice": list(_advice(len(found) > 1)),
    }


def _on_every_rank(rank: Rank, name: str, check: Callable[[], str]) -> Report:
    """Rank 0's finding, or the first failure."""
    try:
        own = {"ok": True, "detail": check()}
    except Exception as error:
        cause = str(error) if isinstance(error, NestError) else f"{type(error).__name__}: {error}"
        where = f"rank {rank.network.rank}: " if rank.network.size > 1 else ""
        own = {"ok": False, "detail": where + cause, "advice": _ADVICE[name]}
    findings = [json.loads(text) for text in rank.network.all_gather_text(json.dumps(own))]
    return {"name": name, **min(findings, key=lambda finding: finding["ok"])}


class _Patient:
    def __init__(self, rank: Rank, name: str) -> None:
        self._rank, self._name = rank, name
        self._device: Device

    def open(self) -> str:
        device = self._device = open_device(self._name, seed=0)
        place = "virtual" if self._name == "virtual" else device.location
        return f"{place}, with the {device.kernels} kernels"

    def collectives(self) -> str:
        """A rank that is alone still goes through the library."""
        device, alone = self._device, self._rank.network.size == 1
        backend = device.backend if isinstance(device, Accelerator) else "gloo"
        if alone:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            network = Network.join(device, _TIMEOUT, dist.group.WORLD if alone else None)
            network.test()
            speed = "one rank; --ranks tests more" if alone else _speed(network, device)
            network.close()
        finally:
            if alone:
                dist.destroy_process_group()
        return f"all-to-all and all-reduce over {backend} are right ({speed})"

    def kernels(self) -> str:
        device, right = self._device, 0
        package = LoadedPackage.named(self._rank.trainer_class.package, device.kernels)
        with device.blocking():
            for group, kernels in zip(package.spec.groups, package.kernels, strict=True):
                for probe in probes(group, table_rows=100, count=40, device=device):
                    if not probe.agrees(kernels):
                        shape = f"width {group.dim}, {group.dtype}"
                        raise DeviceError(f"`{probe.kernel}` differs from torch at {shape}")
                    right += 1
        return f"{right} launches agree with torch"

    def training(self) -> str:
        rank, make = self._rank, self._rank.trainer_class
        found = _losses(make(0, self._device, timeout=_TIMEOUT), rank.share)
        gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=_TIMEOUT))
        alone = cast(dist.ProcessGroup, gloo)  # a group of one is asked only for its size
        expected = _losses(make(0, "cpu", group=alone), Share(rank.spec.batch, 0, 1, 1))
        if not (gap := float((found - expected).abs().max())) < TOLERANCE:
            raise DeviceError(f"the loss differs by {gap:.2g} from that of one CPU rank")
        return f"{STEPS} pipelined steps give the losses of one CPU rank, within {gap:.1g}"


def _losses(trainer: Trainer, share: Share) -> torch.Tensor:
    with trainer:
        batches = islice(GeneratedData(trainer.spec, share, seed=0).batches(), STEPS)
        return torch.stack([step.loss for step in trainer.train(batches)])


def _speed(network: Network, device: Device) -> str:
    sizes, seconds = [_EXCHANGED_FLOATS // network.size] * network.size, []
    for _ in range(4):
        with device.blocking():
            send, receive = torch.zeros(2, sum(sizes), device=device.location)
        started = time.perf_counter()
        with device.blocking():
            network.exchange(send, sizes, receive, sizes)
        seconds.append(time.perf_counter() - started)
    return f"each rank sends {4 * sum(sizes[1:]) / min(seconds) / 1e9:.2g} GB/s"


def _devices() -> Iterator[str]:
    yield f"cpu: {os.cpu_count()} cores"
    for vendor in (vendor for vendor in VENDORS.values() if vendor.present):
        driver = getattr(torch, vendor.type)
        for index in range(driver.device_count()):
            card = driver.get_device_properties(index)
            yield f"{vendor.type}:{index}: {card.name}, {card.total_memory / 2**30:.0f} GiB"


def _advice(has_accelerator: bool) -> Iterator[str]:
    if not has_accelerator:
        built = "finds no GPU" if torch.version.cuda else "is built without CUDA"
        yield f"this torch {built}; `--device virtual` runs the accelerator's code on the CPU"
    if not os.access(cache_folder(), os.W_OK):
        yield f"{cache_folder()} cannot be written, so every run compiles; set NESTC_CACHE"
