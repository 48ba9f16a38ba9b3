"""Each rank's peak memory, while a DLRM whose tables are on `meta` trains under `from_torchrec`.

Run `torchrun --nproc-per-node 2 -m benchmarks.torchrec_memory` in an environment with both nestc
and TorchRec. It needs Linux.
"""

import argparse
import json
import resource

import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

from benchmarks.torchrec_dlrm import dlrm, trainer_of

SAMPLES, STEPS, ROW_BYTES = 1024, 10, 64 * 4


def peak_gb() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


def random_batch(fields: list[str], rows: int) -> Batch:
    lengths = torch.randint(4, (len(fields) * SAMPLES,))
    ids = KeyedJaggedTensor(fields, torch.randint(rows, (int(lengths.sum()),)), lengths=lengths)
    return Batch(torch.rand(SAMPLES, 13), ids, torch.randint(2, (SAMPLES,)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=4, help="of all the tables")
    parser.add_argument("--tables", type=int, default=1)
    options = parser.parse_args()
    fields = [f"c{number}" for number in range(options.tables)]
    rows, before = int(options.gb * 1e9 / ROW_BYTES / options.tables), peak_gb()
    with trainer_of(dlrm(rows, fields)) as trainer:
        *_, last = trainer.train(random_batch(fields, rows) for _ in range(STEPS))
        shards = sorted({group.shard for group in trainer.spec.groups})
        report = {"rank": trainer.rank, "loss": float(last.loss), "shard": shards}
        print(json.dumps(report | {"gb before": before, "gb at peak": peak_gb()}), flush=True)


if __name__ == "__main__":
    main()
