"""TorchRec's own `DLRM`, under `from_torchrec` and under TorchRec, as in speed.py.

Run `python -m benchmarks.torchrec_dlrm` in an environment with both nestc and TorchRec.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain

import nestc
from benchmarks import speed, timing, torchrec_rank, workloads
from benchmarks.torchrec_rank import FIELDS, LR, META, DlrmBatch

SYSTEMS = {"nestc": "nestc", "TorchRec stock": "stock", "TorchRec pipelined": "pipelined"}


def dlrm(rows: int = 100_000, fields: list[str] = FIELDS) -> DLRMTrain:
    tables = [EmbeddingBagConfig(rows, 64, field, feature_names=[field]) for field in fields]
    collection = EmbeddingBagCollection(tables, device=META)
    return DLRMTrain(DLRM(collection, 13, [512, 256, 64], [512, 256, 1]))


def batches_of(workload: str, rank: int) -> list[Batch]:
    batches = map(DlrmBatch.of, workloads.batches(workload, timing.STEPS, rank))
    return [Batch(batch.counts, batch.ids, batch.label) for batch in batches]


def trainer_of(model: DLRMTrain, **options: object) -> "nestc.TorchRecTrainer":
    """With no word of the link or of the lists' lengths."""
    return nestc.from_torchrec(
        model,
        sparse=f"rowwise_adagrad(lr = {LR})",
        dense_optimizer=lambda named: torch.optim.SGD([x for _, x in named], lr=LR),
        device="cpu",
        **options,
    )


def run_rank(workload: str, form: str) -> None:
    dist.init_process_group("gloo")
    batches = batches_of(workload, dist.get_rank())
    if form == "nestc":
        with trainer_of(dlrm()) as trainer:
            timing.report(lambda: trainer.train(batches))
    else:
        model = torchrec_rank.sharded(dlrm(), "model.sparse_arch.embedding_bag_collection")
        timing.report(torchrec_rank.train(model, batches, form))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["onehot", "multihot"])
    parser.add_argument("--link", default="1gbit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        run_rank(*options.rank_of)
        return
    for workload in options.workloads:
        print(f"{workload} at {options.link}", flush=True)
        hosts = speed.HERE / "two-hosts", options.link
        rank = [*hosts, sys.executable, "-m", "benchmarks.torchrec_dlrm", "--rank-of", workload]
        speed.compare({x: [*rank, f] for x, f in SYSTEMS.items()}, 2, options.rounds)


if __name__ == "__main__":
    main()
