"""The host kernels against FBGEMM's on one core: a lookup, and its backward pass with the update.

    python -m benchmarks.host_kernels --torchrec-python .venv-torchrec/bin/python

Both start from the ids, so each pays for its own de-duplication.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.paired import ALLOCATOR

ROWS, IDS, LR, REPEATS, ROUNDS = 1_000_000, 200_000, 0.05, 15, 3
CASES = [(64, 20), (128, 20), (64, 1), (128, 1)]  # a row's width, and a bag's length
Step = Callable[[Tensor, Tensor, Tensor], None]


def fbgemm_step(dim: int) -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
    )
    return lambda ids, starts, gradients: table(ids, starts).backward(gradients)


def nestc_step(dim: int) -> Step:
    from nestc_runtime.core.indexing.host import HOST
    from nestc_runtime.core.jagged import Jagged
    from nestc_runtime.model.package import LoadedPackage
    from nestc_runtime.tables.kernels import Rows
    from tests.support.ranks import build

    package = build(f"""pipeline kernels
        input keys : ids(max = 20)
        input label : float
        table t (rows = {ROWS}, dim = {dim})
        graph {{ logit = linear(sum(t[keys]), 1) }}
        loss bce(logit, label)
        train {{ sparse = rowwise_adagrad(lr = {LR}) }}""")
    (kernels,) = LoadedPackage.named(package.Trainer.package, "host").kernels
    rows = Rows(torch.rand(ROWS, dim), torch.zeros(ROWS, 1))

    def step(ids: Tensor, starts: Tensor, gradients: Tensor) -> None:
        offsets = torch.arange(len(gradients)) * dim
        kernels.gather_sums(
            rows.weights, Jagged(ids, starts), torch.empty(gradients.numel()), offsets
        )
        distinct = HOST.distinct(ids)
        order, first_uses = distinct.occurrences()
        arrivals = Jagged(HOST.segment_ids(starts, len(ids)).mul_(dim)[order], first_uses)
        index = distinct.keys
        kernels.update(rows, index, gradients.view(-1), arrivals, torch.ones(1), LR, 1)

    return step


def milliseconds(step: Step, dim: int, bag: int) -> float:
    generator, times = np.random.default_rng(0), []
    starts, gradients = torch.arange(0, IDS + 1, bag), torch.rand(IDS // bag, dim)
    for ids in [workloads.zipf(generator, ROWS, IDS) for _ in range(REPEATS)]:
        started = time.perf_counter()
        step(ids, starts, gradients)
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


def times_of(python: str, system: str) -> Tensor:
    command = [python, "-m", "benchmarks.host_kernels", "--only", system]
    output = subprocess.check_output(command, env=os.environ | ALLOCATOR, text=True)
    return torch.tensor([float(ms) for ms in output.splitlines()[-1].split()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--torchrec-python", help="a Python that has FBGEMM")
    which.add_argument("--only", choices=["nestc", "fbgemm"], help="print one system's times")
    options = parser.parse_args()
    if options.only:
        torch.set_num_threads(1)
        make = nestc_step if options.only == "nestc" else fbgemm_step
        print(*(milliseconds(make(dim), dim, bag) for dim, bag in CASES))
        return
    ratios = [
        times_of(options.torchrec_python, "fbgemm") / times_of(sys.executable, "nestc")
        for _ in range(ROUNDS)
    ]
    for (dim, bag), ratio in zip(CASES, torch.stack(ratios).median(0).values, strict=True):
        print(f"width {dim}, bags of {bag}: {ratio:.2f} times FBGEMM's speed")


if __name__ == "__main__":
    main()
