"""Each table kernel's share of copy bandwidth, beside the torch operations that it replaces."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.device.findings import Finding, attempt
from benchmarks.device.machine import milliseconds, open_accelerator
from nestc_runtime.devices import Accelerator
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.probes import Probe, probes
from tests.support.ranks import build

PROGRAM = """
pipeline kernels
input history : ids(max = 3)
table items (rows = 100, dim = {dim}, dtype = {dtype})
loss mse(sum(items[history]), 1)
train {{ sparse = rowwise_adagrad(lr = 0.05) }}
"""
# The shapes of rows; the bytes of rows in a launch, several times any device's cache; the repeats.
FULL = ((128, "fp32"), (64, "fp32"), (128, "bf16"), (32, "fp32")), 1 << 28, 20
TOY = ((4, "bf16"),), 1 << 8, 1


def kernels(name: str) -> Iterator[Finding]:
    device, (shapes, size, repeats) = open_accelerator(name), TOY if name == "virtual" else FULL
    with device.blocking():
        source, target = torch.zeros(2, size // 4, device=device.location)
        copy_ms = milliseconds(device, partial(target.copy_, source), repeats)
    bandwidth = 2 * size / copy_ms
    yield {"kernel": "Tensor.copy_", "ms": copy_ms, "GB/s": bandwidth / 1e6}

    def measure(probe: Probe, ours: object) -> Iterator[Finding]:
        with device.blocking():
            is_right = probe.agrees(ours)
            ms, torch_ms = (
                milliseconds(device, partial(call, *probe.arguments), repeats)
                for call in (getattr(ours, probe.kernel), probe.in_torch)
            )
        share = probe.traffic / ms / bandwidth
        yield {"ms": ms, "torch_ms": torch_ms, "of_copy": share, "ok": is_right}

    def measure_all(dim: int, dtype: str) -> Iterator[Finding]:
        ours, calls = _kernels_and_probes(device, dim, dtype, rows=size // 4 // dim)
        for probe in calls:
            yield from attempt({"kernel": probe.kernel}, measure(probe, ours))

    for dim, dtype in shapes:
        yield from attempt({"dim": dim, "dtype": dtype}, measure_all(dim, dtype))


def _kernels_and_probes(
    device: Accelerator, dim: int, dtype: str, rows: int
) -> tuple[object, list[Probe]]:
    generated = build(PROGRAM.format(dim=dim, dtype=dtype))
    package = LoadedPackage.named(generated.Trainer.package, device.kernels)
    (group,), (ours,) = package.spec.groups, package.kernels
    with device.blocking():
        return ours, probes(group, 8 * rows, rows, device)
