"""The compiler's choice of schedule against a handful of others, in paired rounds.

    python -m benchmarks.schedules [--workloads ...] [--links ...] [--rounds N]

The speed workloads run under `two-hosts`. `clicks` runs on this machine, on one rank and on two,
planned as `nestc train` plans it. The ranks start once, and each schedule keeps its trainer.
The rounds are short, many and shuffled: on shared cores, a few long ones can put two schedules
that do the same work over 10% apart.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from benchmarks import timing
from benchmarks.paired import ALLOCATOR, ratios, with_range
from nestc.cli.machines import job_clusters
from nestc.cluster import Cluster, read_cluster
from nestc.compiler import Package, compile_program
from nestc_dsl import load

if TYPE_CHECKING:
    from nestc_runtime.training.trainer import Batch, Trainer

HERE = Path(__file__).resolve().parent
WORKLOADS = "sequence", "onehot", "multihot", "clicks"
LINKS_MBIT = {"500mbit": 500, "1gbit": 1000, "4gbit": 4000, "100gbit": 100_000}
# What these leave open, the compiler chooses.
RIVALS = [
    {"lookahead": "0", "micro_batches": "1", "store": "device"},
    {"lookahead": "1", "micro_batches": "1", "early_rows": "false"},
    {"lookahead": "1", "micro_batches": "1", "early_rows": "true"},
    {"lookahead": "1", "micro_batches": "2"},
    {"lookahead": "1", "micro_batches": "4"},
    {"shard": "rows"},
    {"shard": "table"},
]
WARM_UP_STEPS, READ_AHEAD = 2, 8
HOPELESS, FIRST_ROUNDS = 1.25, 7  # a rival this much slower after those rounds is not run again


class Bench:
    """One workload on this rank."""

    def __init__(self, workload: str, steps: int, stack: ExitStack) -> None:
        from nestc_runtime.distributed.network import Network

        self._workload, self._stack = workload, stack
        self._steps = steps * (4 if workload == "clicks" else 1)  # whose steps are far shorter
        self._network = stack.enter_context(closing(Network.join()))
        self._trainers: dict[str, Trainer] = {}
        self._batches: list[Batch] = []

    def compare(self, title: str, cluster: Cluster, rounds: int) -> None:
        folder = HERE.parent / "examples" if self._workload == "clicks" else HERE / "programs"
        programs = (load(folder / f"{self._workload}.nest", x) for x in ({}, *RIVALS))
        packages = {_named(x): x for x in (compile_program(p, None, cluster) for p in programs)}
        chosen, *others = running = list(packages)
        times: dict[str, list[float]] = {name: [] for name in packages}
        for name, package in packages.items():
            self._open(name, package)
        order = random.Random(0)  # the same on every rank
        for number in range(1, rounds + 1):
            for name in order.sample(running, len(running)):
                times[name].append(self._step_ms(self._trainers[name]))
            if number == FIRST_ROUNDS:
                running = [x for x in running if median(ratios(times[x], times[chosen])) < HOPELESS]
        if self._network.rank == 0:
            print(_report(f"{self._workload} {title}", packages, times, chosen, others), flush=True)

    def _open(self, name: str, package: Package) -> None:
        from nestc_runtime.core.importing import import_package

        if name not in self._trainers:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            trainer = import_package(package.write(folder)).Trainer(device="cpu")
            self._trainers[name] = self._stack.enter_context(trainer)
            self._batches = self._batches or self._make_batches(trainer)
            list(trainer.train(self._batches[:WARM_UP_STEPS]))  # which loads its kernels

    def _make_batches(self, trainer: "Trainer") -> "list[Batch]":
        from benchmarks import workloads
        from nestc_runtime.data.generated import GeneratedData
        from nestc_runtime.data.shares import Share

        count = WARM_UP_STEPS + self._steps + READ_AHEAD
        if self._workload != "clicks":
            return list(workloads.batches(self._workload, count, trainer.rank))
        share = Share(trainer.spec.batch, trainer.rank, trainer.world_size, 1)
        batches = list(GeneratedData(trainer.spec, share, seed=0).batches())
        return [batches[number % len(batches)] for number in range(count)]

    def _step_ms(self, trainer: "Trainer") -> float:
        """Rank 0's time, on every rank, so that all drop the same rivals."""
        with closing(trainer.train(self._batches)) as steps:
            ms = timing.step_ms(steps, WARM_UP_STEPS, self._steps)
        return float(self._network.all_gather_text(str(ms))[0])


def _named(package: Package) -> str:
    """Equal for two schedules that do the same."""
    summary = package.summary
    parts = [f"lookahead {summary['lookahead']}", f"micro-batches {summary['micro_batches']}"]
    parts += ["early rows"] * bool(summary["early_rows"])
    parts += sorted({f"{way.shard}/{way.send}" for way, _ in package.sharding.values()})
    return ", ".join(parts + ["store = device"] * (not package.plan.tables.cached))


def _report(
    title: str,
    packages: Mapping[str, Package],
    times: Mapping[str, Sequence[float]],
    chosen: str,
    others: Sequence[str],
) -> str:
    over = {name: ratios(times[chosen], times[name]) for name in others}
    best = max(others, key=lambda name: median(over[name]))
    lines = [f"{title}: the choice takes {with_range(over[best])} times the best other's step"]
    for name, package in packages.items():
        figures = f"{median(times[name]):7.1f} ms, simulated {package.search.estimate.step_ms:6.1f}"
        against = f"choice / this {with_range(over[name])}" if name in over else "the choice"
        lines.append(f"  {name:<70}{figures}   {against}")
    return "\n".join(lines)


def on_a_rank(options: argparse.Namespace) -> None:
    from benchmarks import shaped

    for workload in options.workloads:
        with ExitStack() as stack:
            bench = Bench(workload, options.steps, stack)
            if workload == "clicks":
                cluster = job_clusters(None, 1, "cpu")["cpu"]
                bench.compare(f"on {cluster.workers} rank(s)", cluster, options.rounds)
                continue
            shaped.require_two_hosts()
            for link in options.links:
                shaped.shape_link(LINKS_MBIT[link])
                cluster = read_cluster(HERE / "clusters" / f"{link}.toml")
                bench.compare(f"at {link}", cluster, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--links", nargs="+", choices=LINKS_MBIT, default=LINKS_MBIT)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--steps", type=int, default=4, help="that are timed in each round")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        on_a_rank(options)
        return

    def start(launcher: Sequence[object], workloads: Sequence[str]) -> None:
        rank = ["-m", __spec__.name, *sys.argv[1:], "--as-rank", "--workloads", *workloads]
        command = [*map(str, launcher), *rank]
        subprocess.run(command, cwd=HERE.parent, env=os.environ | ALLOCATOR, check=True)

    if over_links := [name for name in options.workloads if name != "clicks"]:
        start([HERE / "two-hosts", "100gbit", sys.executable], over_links)
    if "clicks" in options.workloads:
        start([sys.executable], ["clicks"])
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        start([sys.executable, *torchrun, "--nproc-per-node=2"], ["clicks"])


if __name__ == "__main__":
    main()
