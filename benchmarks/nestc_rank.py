"""One rank of a workload under nestc: `python -m benchmarks.nestc_rank WORKLOAD PACKAGES`."""

import importlib
import os
import sys

from benchmarks import timing, workloads

if __name__ == "__main__":
    workload, packages = sys.argv[1:]
    sys.path.insert(0, packages)
    batches = workloads.batches(workload, timing.STEPS, int(os.environ.get("RANK", "0")))
    with importlib.import_module(workload).Trainer(device="cpu") as trainer:
        timing.report(lambda: trainer.train(batches))
