"""Memory with 4 GB of tables, and the step with ten times the rows or the batch. Linux only.

benchmarks/two-hosts 100gbit python -m benchmarks.scale
"""

from itertools import cycle, islice
from statistics import median

import torch

from benchmarks import shaped, workloads
from benchmarks.jagged import resident_megabytes
from nestc_runtime.distributed.network import Network
from nestc_runtime.training.trainer import Trainer
from tests.support.ranks import build

TEXT = (shaped.PROGRAMS / "onehot.nest").read_text()
TABLES, ROWS, DIM, SAMPLES = 26, 100_000, 64, 1024
LARGE_ROWS, LONG_RUN, MBIT = 600_000, 2000, 100_000


def trainer_of(rows: int, samples: int) -> Trainer:
    text = TEXT.replace(f"rows = {ROWS:_}", f"rows = {rows}")
    return build(text, batch=2 * samples).Trainer(device="cpu")


def memory(rank: int) -> str:
    some = workloads.dlrm_batches(100, rank, LARGE_ROWS, SAMPLES)
    shard, peaks = TABLES * LARGE_ROWS * (DIM + 1) * 4 / 2 / 1e6, {}
    with trainer_of(LARGE_ROWS, SAMPLES) as trainer:
        for step in trainer.train(islice(cycle(some), LONG_RUN)):
            if step.index + 1 in (LONG_RUN // 10, LONG_RUN):
                peaks[step.index + 1] = round(resident_megabytes("VmHWM"))
    return f"a shard of {shard:.0f} MB; peak MB after so many steps: {peaks}"


def growth(rank: int) -> str:
    sizes = {"rows": (10 * ROWS, SAMPLES), "batch": (ROWS, 10 * SAMPLES), "base": (ROWS, SAMPLES)}
    times = {name: [] for name in sizes}
    for name, size in [*sizes.items()] * 3:
        with trainer_of(*size) as trainer:
            batches = workloads.dlrm_batches(shaped.STEPS, rank, *size)
            times[name].append(shaped.step_ms(trainer, batches, MBIT))
    base = torch.tensor(times.pop("base"))
    ratios = {name: median((torch.tensor(ms) / base).tolist()) for name, ms in times.items()}
    return ", ".join(f"ten times the {name}: {ratio:.2f} times" for name, ratio in ratios.items())


if __name__ == "__main__":
    shaped.require_two_hosts()
    own_rank = Network.join().rank
    for measure in (memory, growth):
        line = measure(own_rank)
        if own_rank == 0:
            print(line, flush=True)
