"""Measures the memory of a dynamic table whose ids are each seen once, with and without admission.

    python -m benchmarks.admission --ids 10000000

Each case has a process of its own. Its figure is the growth of resident memory from the end of
the first step, by when the kernels are loaded, to the end of the last.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from tests.support.ranks import build

PROGRAM = """\
pipeline admission
const ADMIT_AFTER = 1
input seen  : ids(max = 8)
input click : float
table items (rows = dynamic, dim = 64, admit_after = ADMIT_AFTER)
graph { logit = linear(sum(items[seen]), 1) }
loss bce(logit, click)
train { batch = 1000; sparse = sgd(lr = 0.05) }
"""
BATCH, IDS = 1000, 8


def batch(step: int) -> dict[str, object]:
    ids = torch.arange(BATCH * IDS) + step * BATCH * IDS
    return {"seen": (ids, torch.full([BATCH], IDS)), "click": torch.ones(BATCH)}


def grown_megabytes(ids: int, admit_after: int) -> float:
    torch.set_num_threads(1)
    process, steps = psutil.Process(), ids // (BATCH * IDS)
    with build(PROGRAM, ADMIT_AFTER=admit_after).Trainer(device="cpu") as trainer:
        list(trainer.train([batch(0)]))
        before = process.memory_info().rss
        assert sum(1 for _ in trainer.train(map(batch, range(1, steps)))) == steps - 1
        return (process.memory_info().rss - before) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ids", type=int, default=10_000_000)
    ids = parser.parse_args().ids
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        without, admitting = pool.map(grown_megabytes, [ids, ids], [1, 2])
    found = {"megabytes": {"without": without, "with": admitting}, "share": admitting / without}
    print(json.dumps(found))
