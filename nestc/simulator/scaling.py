"""How throughput grows with the workers, when each keeps its number of samples."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Simulator
from nestc_dsl.program import Program


@dataclass(frozen=True)
class Point:
    workers: int
    step_ms: float
    samples_per_second: float


def scaling(simulator: Simulator, program: Program, plan: Path | None = None) -> list[Point]:
    """At the cluster's size and each power of two below it, where the program fits."""
    most = simulator.cluster.workers
    samples, points = -(-program.train.batch // most), []
    for workers in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        resized = replace(simulator, cluster=replace(simulator.cluster, workers=workers))
        train = replace(program.train, batch=samples * workers)
        with suppress(DoesNotFit):
            step_ms = resized.predict(replace(program, train=train), plan).step_ms
            points.append(Point(workers, step_ms, 1000 * train.batch / step_ms))
    return points


def unpipelined(program: Program) -> Program:
    plain = replace(program.schedule, lookahead=0, micro_batches=1, staleness=0)
    return replace(program, schedule=plain)
