"""What the check for values that are not finite costs, as a share of a step's CPU time.

python -m benchmarks.finite_check [--steps N] [WORKLOAD ...]

The check is timed by itself, inside real steps of one CPU rank, so it meets the caches as they are.
"""

import argparse
import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from benchmarks.workloads import batches
from nestc.compiler import compile_program
from nestc_dsl import load
from nestc_runtime.training.stages import dense, exchange

WORKLOADS = ("onehot", "multihot", "sequence")
WARM_UP_STEPS, TARGET = 4, 0.03


def share_of_a_step(workload: str, steps: int, folder: Path) -> float:
    program = load(Path(__file__).with_name("programs") / f"{workload}.nest")
    compile_program(program).write(folder)
    importlib.invalidate_caches()
    seconds: list[float] = []

    def timed(check: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            began = time.thread_time()
            result = check(*arguments)
            seconds.append(time.thread_time() - began)
            return result

        return run

    data = batches(workload, WARM_UP_STEPS + steps + 2, rank=0)
    with (
        mock.patch.object(dense, "_bound_row_gradients", timed(dense._bound_row_gradients)),
        mock.patch.object(exchange, "_exceeds", timed(exchange._exceeds)),
        importlib.import_module(workload).Trainer(device="cpu") as trainer,
    ):
        marks = [(time.process_time(), sum(seconds)) for _ in trainer.train(data)]
    first, last = marks[WARM_UP_STEPS - 1], marks[WARM_UP_STEPS - 1 + steps]
    step_ms, check_ms = (1000 * (b - a) / steps for a, b in zip(first, last, strict=True))
    print(f"{workload}: {check_ms:.2f} ms of {step_ms:.1f} ms, or {check_ms / step_ms:.1%}")
    return check_ms / step_ms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that a thread's time is all of its kernels'
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        shares = [share_of_a_step(x, options.steps, Path(folder)) for x in options.workloads]
    return max(shares) >= TARGET


if __name__ == "__main__":
    sys.exit(main())
