"""GAUC's CPU time as the rows grow, and the rows that a rank holds: `python -m benchmarks.gauc`.

There are ten rows for each user, in random order. The ranks are processes, over loopback.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from nestc_runtime.dense.scored import Scored
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.metrics import auc

BATCH, ROWS_A_USER = 8192, 10


def measure(rows: int, network: Network) -> tuple[float, float, int]:
    """The GAUC, this rank's CPU seconds, and the rows that it had after the exchange."""
    random, own = torch.Generator().manual_seed(network.rank), rows // network.size
    scores = torch.randn(own, 1, generator=random)
    labels = (torch.rand(own, 1, generator=random) < scores.sigmoid()).float()
    users = torch.randint(rows // ROWS_A_USER, (own,), generator=random)
    held, pairs = [], auc._pairs
    auc._pairs = lambda some: held.append(len(some.scores)) or pairs(some)
    started, metric = time.process_time(), auc.Auc(grouped=True)
    for batch in zip(scores.split(BATCH), labels.split(BATCH), users.split(BATCH), strict=True):
        metric.add(Scored(batch[0], batch[1], groups=batch[2]))
    value = metric.total(network)
    auc._pairs = pairs
    return value, time.process_time() - started, sum(held)


def run_rank(rank: int, ranks: int, rendezvous: str, sizes: list[int]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    network = Network.join()
    for rows in sizes:
        value, seconds, held = measure(rows, network)
        each = torch.cat(list(network.all_gather(torch.tensor([[seconds, held]]))))
        if network.rank == 0:
            print(
                f"{rows:,} rows: GAUC {value:.4f}, {each[:, 0].sum():.2f} CPU seconds in all, "
                f"{1e9 * each[:, 0].sum() / rows:.0f} ns a row; "
                f"the fullest of {network.size} ranks holds {each[:, 1].max() / rows:.1%}"
            )
    network.close()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 3 * 10**6, 10**7])
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, Path(folder, "rendezvous").as_uri(), options.rows
        torch.multiprocessing.spawn(run_rank, arguments, options.ranks)


if __name__ == "__main__":
    main()
