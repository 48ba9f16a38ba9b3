"""The device under test: what it is, how quick it can be, and how work on it is timed."""

import os
import platform
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import pairwise

import torch

from benchmarks.device.findings import Finding
from nestc_runtime.devices import Accelerator, open_device
from nestc_runtime.errors import DeviceError

# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. TF32 has half of that.
PEAKS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989, "NVIDIA A100-SXM4-80GB": 312}


def describe(name: str) -> Iterator[Finding]:
    try:
        device = open_accelerator(name)
    except DeviceError as error:
        yield {"ok": False, "unusable": str(error)}
        return
    versions = {each.name: each.version for each in metadata.distributions()}
    packages = ("triton", "triton-ascend", "numpy", "numba", "torchrec")
    yield {
        "card": card_of(device),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: versions[package] for package in packages if package in versions},
    }


def open_accelerator(name: str, seed: int = 0) -> Accelerator:
    if not isinstance(device := open_device(name, seed), Accelerator):
        raise DeviceError("this needs an accelerator; `--device virtual` tries it at toy size")
    return device


def card_of(device: Accelerator) -> str:
    if device.location.type == "cpu":
        return "virtual"
    return torch.get_device_module(device.location).get_device_name(device.location)


def peak_flops(device: Accelerator, precision: str) -> float | None:
    teraflops = PEAKS.get(card_of(device))
    return teraflops and teraflops * 1e12 / (1 if precision == "bf16" else 2)


def matmul_flops(device: Accelerator, precision: str, side: int) -> float:
    """What one large product reaches, which stands in for the peak of a card that is not listed."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with device.blocking():
        left, right = torch.randn(2, side, side, dtype=dtype, device=device.location)
        return 2 * side**3 / milliseconds(device, partial(torch.mm, left, right), 10) * 1000


def milliseconds(device: Accelerator, launch: Callable[[], object], repeats: int) -> float:
    """The median, by the device's own clock. Launches are queued back to back."""
    launch()
    marks = [device.mark()]
    for _ in range(repeats):
        launch()
        marks.append(device.mark())
    seconds = [mark() for mark in marks]
    return 1000 * statistics.median(b - a for a, b in pairwise(seconds))
