"""Measures an incremental save against a whole one, and what tracking the changed rows costs.

    python -m benchmarks.increments --gigabytes 2 --changed 0.01

Tracking is timed by itself, as the CPU time inside `Changes.note` over that of the whole steps.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from nestc_runtime.checkpoints.reading import open_checkpoint
from nestc_runtime.tables.changes import Changes
from tests.support.ranks import build

PROGRAM = """\
pipeline increments
const ROWS = 1
input seen  : ids(max = 8)
input click : float
table items (rows = ROWS, dim = 64)
graph { logit = mlp(sum(items[seen]), [64, 1]) }
loss bce(logit, click)
train { batch = 1024; sparse = rowwise_adagrad(lr = 0.05) }
"""
BATCH, IDS, ROW_BYTES = 1024, 8, 256
TIMED_STEPS = 100


def batches(ids: torch.Tensor) -> list[dict[str, object]]:
    """Batches that use each of these ids once."""
    return [
        {"seen": (part, torch.full([len(part) // IDS], IDS)), "click": torch.ones(len(part) // IDS)}
        for part in ids[: len(ids) // IDS * IDS].split(BATCH * IDS)
    ]


def timed(work: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def study(folder: Path, gigabytes: float, changed: float, store: str) -> dict[str, object]:
    rows, note, noting = int(gigabytes * 1e9 / ROW_BYTES), Changes.note, []

    def timed_note(changes: Changes, group: int, places: torch.Tensor) -> None:
        start = time.thread_time()
        note(changes, group, places)
        noting.append(time.thread_time() - start)

    with build(PROGRAM, ROWS=rows, store=store).Trainer(device="cpu") as trainer:
        list(trainer.train(batches(torch.arange(BATCH * IDS))))
        whole = timed(lambda: trainer.save(folder / "whole"))
        list(trainer.train(batches(torch.randperm(rows)[: int(rows * changed)])))
        increment = timed(lambda: trainer.save(folder / "increment", base=folder / "whole"))
        steps = batches(torch.randint(rows, [TIMED_STEPS * BATCH * IDS]))
        with mock.patch.object(Changes, "note", timed_note):
            training = timed(lambda: list(trainer.train(steps)))
    for name, figures in (("whole", whole), ("increment", increment)):
        figures["bytes"] = sum(file.stat().st_size for file in (folder / name).rglob("*"))
    assert open_checkpoint(folder / "increment").manifest.base and noting
    shares = {key: increment[key] / whole[key] for key in whole}
    tracking = sum(noting) / training["cpu_seconds"]
    return {"whole": whole, "increment": increment, "shares": shares, "tracking": tracking}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--changed", type=float, default=0.01, help="the share of the rows")
    parser.add_argument("--store", default="device", choices=["device", "memory"])
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        found = study(Path(scratch), options.gigabytes, options.changed, options.store)
    print(json.dumps(found))
