"""The calibrated simulator and the tuner against real steps, on two one-core ranks.

    benchmarks/two-hosts 1gbit python -m benchmarks.calibration [WORKLOAD]

Each round calibrates at one setting. Then it reshapes the link of its own two private hosts, and
times other schedules there. Predictions and times are medians over the rounds, and the tuner has
only the first calibration. Exits with 1 if a prediction or the tuner's choice is too far out.
"""

import argparse
import importlib
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import torch

from benchmarks import shaped, workloads
from nestc.cluster import read_cluster
from nestc.compiler import compile_program
from nestc.simulator.prediction import Simulator
from nestc.tuner import tune
from nestc_dsl import Program, load
from nestc_runtime.data.shares import Batch
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.probing import probe
from nestc_runtime.job.surveying import survey
from nestc_runtime.job.tasks import Probe, Timing
from nestc_runtime.training.trainer import Trainer

LINKS_MBIT, CALIBRATED_MBIT = (500, 1000, 4000), 1000
CALIBRATED = {"lookahead": "1", "micro_batches": "2", "early_rows": "false"}
SCHEDULES = [
    {"lookahead": "0", "micro_batches": "1", "early_rows": "false"},
    *(CALIBRATED | {"micro_batches": count} for count in ("1", "2", "4", "8")),
    CALIBRATED | {"early_rows": "true"},
]
ROUNDS = 5  # over all the schedules, so that a slow minute slows no one of them alone
PREDICTION_BOUND, CHOICE_BOUND = 0.20, 0.10
CLUSTER = read_cluster(Path(__file__).parent / "clusters" / "1gbit.toml")

Choice = Mapping[str, str]


class Bench:
    def __init__(self, workload: str, scratch: Path) -> None:
        self.network, self._scratch = Network.join(), scratch
        self._file = shaped.PROGRAMS / f"{workload}.nest"
        self._batches = workloads.batches(workload, shaped.STEPS, self.network.rank)
        self._workload = workload

    def program(self, choice: Choice) -> Program:
        return load(self._file, choice)

    def calibrated(self) -> Simulator:
        """The same on both ranks, so that both tune alike."""
        program = self.program(CALIBRATED)
        shaped.shape_link(CALIBRATED_MBIT)
        with self._trainer(CALIBRATED) as trainer:
            own = probe(trainer, self._batches_of, program.train.batch // 2)
        first = json.loads(self.network.all_gather_text(json.dumps(asdict(own)))[0])
        found = survey(trainer.spec, workloads.batches(self._workload, 64, rank=0))
        measured = Probe(**first | {"timings": [Timing(**each) for each in first["timings"]]})
        return Simulator(CLUSTER, found).calibrated(program, measured).on_links_of(measured)

    def step_ms(self, choice: Choice) -> dict[int, float]:
        """At each link's rate."""
        with self._trainer(choice) as trainer:
            return {mbit: shaped.step_ms(trainer, self._batches, mbit) for mbit in LINKS_MBIT}

    def _batches_of(self, samples: int) -> Iterator[Batch]:
        for batch in self._batches:
            yield {name: _first(samples, column) for name, column in batch.items()}

    @contextmanager
    def _trainer(self, choice: Choice) -> Iterator[Trainer]:
        package = compile_program(self.program(choice), cluster=CLUSTER)
        folder = package.write(Path(tempfile.mkdtemp(dir=self._scratch))).parent
        for name in [name for name in sys.modules if name.partition(".")[0] == package.name]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        with importlib.import_module(package.name).Trainer(device="cpu") as trainer:
            yield trainer


def _first(samples: int, column: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> object:
    if isinstance(column, tuple):
        values, lengths = column
        return values[: int(lengths[:samples].sum())], lengths[:samples]
    return column[:samples]


def compare(bench: Bench) -> Iterator[tuple[str, bool]]:
    """Lines of the report, each with whether it is within its bound."""
    simulators, rounds = [bench.calibrated()], []
    tuned = {x: tune(bench.program, _at(x, simulators[0]), {}).best.choice for x in LINKS_MBIT}
    distinct = {_named(choice): tuple(choice.items()) for choice in (*SCHEDULES, *tuned.values())}
    choices = list(distinct.values())
    for number in range(ROUNDS):
        if number:
            simulators.append(bench.calibrated())
        rounds.append({choice: bench.step_ms(dict(choice)) for choice in choices})

    def measured(choice: tuple[tuple[str, str], ...], mbit: int) -> float:
        return median(times[choice][mbit] for times in rounds)

    yield "| Mbit/s | schedule | predicted ms | measured ms | error |", True
    for mbit in LINKS_MBIT:
        for choice in choices:
            real = measured(choice, mbit)
            program = bench.program(dict(choice))
            predicted = median(_at(mbit, each).predict(program).step_ms for each in simulators)
            error = predicted / real - 1
            line = (
                f"| {mbit} | {_named(dict(choice))} | {predicted:.1f} | {real:.1f} | {error:+.0%} |"
            )
            yield line, abs(error) <= PREDICTION_BOUND
    for mbit, choice in tuned.items():
        best = min(measured(each, mbit) for each in choices)
        loss = measured(distinct[_named(choice)], mbit) / best - 1
        line = (
            f"at {mbit} Mbit/s the tuner chose {_named(choice)}: {loss:.0%} over the best measured"
        )
        yield line, loss <= CHOICE_BOUND


def _at(mbit: int, simulator: Simulator) -> Simulator:
    return replace(simulator, cluster=replace(simulator.cluster, inter_host_gb_s=mbit / 8000))


def _named(choice: Choice) -> str:
    plain = {("groups", "1"), ("early_rows", "false"), ("cluster", "none")}
    return ", ".join(f"{k} {v}" for k, v in choice.items() if v != "auto" and (k, v) not in plain)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=("sequence", "onehot"), default="sequence")
    workload = parser.parse_args().workload
    shaped.require_two_hosts()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(workload, Path(scratch))
        report = list(compare(bench))
    if bench.network.rank != 0:
        return 0
    for line, within in report:
        print(line if within else f"{line}  <- out of bounds")
    return 0 if all(within for _, within in report) else 1


if __name__ == "__main__":
    sys.exit(main())
