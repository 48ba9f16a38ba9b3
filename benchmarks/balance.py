"""How even `balance = tokens` leaves the ranks, on the lists of `benchmarks.jagged`.

Run it from the repository's root: `python -m benchmarks.balance`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.jagged import PROGRAM, ROWS, SAMPLES, log_normal_lengths
from nestc_codegen.lower import lower
from nestc_dsl import parse
from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.routing.balancing import Costs, assign_by_cost, costs_of

TEXT = PROGRAM.replace("BLOCK", "hstu")
TERMS = lower(parse(TEXT)).train.costs


def lengths_of(shares: int) -> torch.Tensor:
    return torch.cat([log_normal_lengths() for _ in range(shares)])


def global_costs(ranks: int) -> Costs:
    lengths = lengths_of(ranks)
    history = Jagged.from_lengths(torch.zeros(int(lengths.sum()), dtype=torch.int64), lengths)
    return costs_of(Columns(len(lengths), {}, {"history": history}), TERMS)


def evenness(ranks: int, batches: int) -> None:
    excess: dict[str, list[float]] = {"as given": [], "dealt": []}
    for costs in (global_costs(ranks) for _ in range(batches)):
        ways = np.arange(len(costs)) // SAMPLES, assign_by_cost(costs, 1, ranks)
        for found, hands in zip(excess.values(), ways, strict=True):
            found.append(np.bincount(hands, costs).max() * ranks / costs.sum() - 1)
    print(f"the costliest of {ranks:,} ranks, above the mean, over {batches:,} batches:")
    for name, found in excess.items():
        print(f"  {name:9} {np.mean(found):7.2%} on average, {max(found):7.2%} at worst")
    seconds = min(timeit.repeat(lambda: assign_by_cost(costs, 1, ranks), number=1))
    print(f"  an assignment takes {1000 * seconds:.2f} ms")


def step_times(ranks: int, steps: int, repeats: int) -> None:
    lengths = lengths_of(ranks * steps).tolist()
    with tempfile.TemporaryDirectory() as folder:
        program, data = Path(folder, "jagged.nest"), Path(folder, "lists.parquet")
        program.write_text(TEXT)
        pq.write_table(
            pa.table({"history": [torch.randint(ROWS, (n,)).numpy() for n in lengths]}), data
        )
        command = [sys.executable, "-m", "nestc", "train", program, f"--data={data}", "--json"]
        command += [f"--ranks={ranks}", f"--set=batch={ranks * SAMPLES}"]
        for balance in ("none", "tokens") * repeats:
            report = json.loads(subprocess.check_output([*command, f"--set=balance={balance}"]))
            print(f"balance = {balance}: {1000 * report['seconds'] / steps:.0f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, metavar="RANKS", help="time real steps instead")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.train:
        step_times(options.train, options.steps, options.repeats)
    else:
        evenness(ranks=16, batches=1000)
        evenness(ranks=1536, batches=10)


if __name__ == "__main__":
    main()
