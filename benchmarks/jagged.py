"""A training step on jagged lists against the padded model's, on one core. Linux only.

Run it from the repository's root: `python -m benchmarks.jagged`.
"""

import argparse
import ctypes
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from nestc_runtime.training.trainer import Batch, Trainer
from tests.support import padded
from tests.support.ranks import build

SAMPLES, MEDIAN, SIGMA, LONGEST = 32, 128, 1.0, 1024
ROWS, HEADS, NEGATIVES, TEMPERATURE, RATE = 10_000, 2, 256, 0.1, 0.01
PROGRAM = f"""
pipeline jagged
input history : ids(max = {LONGEST})
table items (rows = {ROWS}, dim = 64)
graph {{ state = BLOCK(items[drop_last(history)], layers = 2, heads = {HEADS}) }}
loss sampled_softmax(state, items, drop_first(history), {NEGATIVES}, {TEMPERATURE})
train {{ batch = {SAMPLES}, sparse = sgd(lr = {RATE}), dense = sgd(lr = {RATE}) }}
schedule {{ micro_batches = 1 }}
"""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # glibc's mallopt
Train = Callable[[Sequence[Batch]], object]


def batch_of(lengths: torch.Tensor) -> Batch:
    return {"history": (torch.randint(ROWS, (int(lengths.sum()),)), lengths)}


def log_normal_lengths() -> torch.Tensor:
    return (MEDIAN * (SIGMA * torch.randn(SAMPLES)).exp()).round().long().clamp(max=LONGEST)


def padded_training(block: str, trainer: Trainer) -> Train:
    """Pads each batch to its own longest list, not to the declared maximum."""
    weights = {name: value.requires_grad_() for name, value in trainer.state_dict().items()}
    optimizer = torch.optim.SGD(weights.values(), lr=RATE)

    def train(batches: Sequence[Batch]) -> None:
        for batch in batches:
            negatives = torch.randint(ROWS, (NEGATIVES,))
            padded.loss(block, weights, batch, negatives, HEADS, TEMPERATURE).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def resident_megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def peak_megabytes(train: Train, batches: Sequence[Batch]) -> float:
    """How far training raises the resident set, when all that is freed goes back at once."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)
    train([batch_of(torch.full([SAMPLES], 3))])  # loads the code, and compiles the kernels
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    train(batches)
    return resident_megabytes("VmHWM") - before


def step_milliseconds(train: Train, batches: Sequence[Batch]) -> float:
    """Freed memory is kept, so that neither model is timed on page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    train([max(batches, key=lambda batch: batch["history"][1].max())])
    started = time.perf_counter()
    train(batches)
    return 1000 * (time.perf_counter() - started) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", choices=list(padded.LAYERS), default="hstu")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches = [batch_of(log_normal_lengths()) for _ in range(options.steps)]
    with build(PROGRAM.replace("BLOCK", options.block)).Trainer(device="cpu") as trainer:
        models = (lambda some: list(trainer.train(some)), padded_training(options.block, trainer))
        memory = [peak_megabytes(train, batches) for train in models]
        times = [step_milliseconds(train, batches) for train in models]
    print(f"step    {times[0]:6.0f} ms, padded {times[1]:6.0f} ms: {times[1] / times[0]:.1f} times")
    print(f"memory  {memory[0]:6.0f} MB, padded {memory[1]:6.0f} MB: {memory[0] / memory[1]:.1%}")


if __name__ == "__main__":
    main()
