"""Runs one part: `python -m benchmarks.device.part PART DEVICE FILE SECONDS DATA`."""

import faulthandler
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.device.findings import Finding, attempt, report


def findings_of(part: str, device: str, data: str) -> Iterator[Finding]:
    """Each imports only its own, so that a broken import fails no other part."""
    if part == "machine":
        from benchmarks.device.machine import describe

        yield from describe(device)
    elif part in ("parity", "attention"):
        from benchmarks.device import parity

        yield from (parity.tables if part == "parity" else parity.attention)(device)
    elif part == "clicks":
        from benchmarks.device.clicks import clicks

        yield from clicks(device, data)
    elif part == "kernels":
        from benchmarks.device.kernels import kernels

        yield from kernels(device)
    else:
        from benchmarks.device.steps import steps

        yield from steps(part, device)


def main(part: str, device: str, file: str, seconds: str, data: str) -> None:
    gc.set_threshold(700, 10, 1000)  # as a rank of `nestc train` has
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds), 0.001), exit=True)
    if device == "virtual":  # Triton fixes its mode when torch imports it
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    for finding in attempt({}, findings_of(part, device, data)):
        report(Path(file), finding)
    sys.stdout.flush()
    os._exit(0)  # a case that failed may have left a thread waiting


if __name__ == "__main__":
    main(*sys.argv[1:])
