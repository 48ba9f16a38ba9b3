"""Estimates a program's step on a cluster, and how it scales, perhaps from measurements."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nestc.compiler import scheduled
from nestc.simulator.calibration import Calibration
from nestc.simulator.costs import Costs, work_from
from nestc.simulator.estimate import CostModel, Estimate, predict
from nestc.simulator.memory import DoesNotFit, memory_of
from nestc.simulator.stages import Stages
from nestc.workload import dense_size
from nestc_codegen.lower import lower
from nestc_dsl.program import Program
from nestc_runtime.job.tasks import Probe


@dataclass(frozen=True)
class Simulator(CostModel):
    """Simulates a program under the plan that `nestc compile` gives it for the same cluster."""

    def predict(self, program: Program, plan_path: Path | None = None) -> Estimate:
        """Raises `Refuted` unless the plan is proved, and `DoesNotFit` unless it fits."""
        stages = self.stages(program, plan_path)
        memory = memory_of(stages)
        memory.check(self.cluster)
        return replace(predict(stages.plan, self.work(stages)), memory=memory)

    def from_costs(self, program: Program, costs: Costs, plan_path: Path | None = None) -> Estimate:
        stages = self.stages(program, plan_path)
        return predict(stages.plan, work_from(costs, stages.plan, stages.workload.distinct_tables))

    def stages(self, program: Program, plan_path: Path | None = None) -> Stages:
        search, plan, _ = scheduled(program, plan_path, self.cluster)
        workload = self.workload(lower(search.settings.placed(program, plan)))
        return Stages(plan, workload, dense_size(program, workload))

    def calibrated(self, probed: Program, probe: Probe) -> Self:
        """A simulator with the speeds that a real run of `probed` showed."""
        stages = self.stages(probed)
        modelled = [_as_probed(stages, probe, timing.samples).costs() for timing in probe.timings]
        return replace(self, calibration=Calibration.of(probe, modelled))

    def predict_probe(self, probed: Program, probe: Probe) -> Estimate:
        """The step of that run itself, on its own ranks and link, to hold against its time."""
        stages = self.stages(probed)
        there = replace(stages.workload, cluster=self.on_links_of(probe).cluster)
        stages = _as_probed(
            Stages(stages.plan, there, stages.dense), probe, probe.timings[0].samples
        )
        return predict(stages.plan, self.work(stages))

    def on_links_of(self, probe: Probe) -> Self:
        """A simulator whose workers are all joined by the link that the run measured, if any."""
        if probe.link_gb_s is None or probe.latency_us is None:
            return self
        apart = replace(self.cluster, workers_per_host=1, latency_us=probe.latency_us)
        return replace(self, cluster=replace(apart, inter_host_gb_s=probe.link_gb_s))


def _as_probed(stages: Stages, probe: Probe, samples: float) -> Stages:
    cluster = replace(stages.workload.cluster, workers=probe.ranks)
    workload = replace(stages.workload, cluster=cluster, samples=samples)
    return Stages(stages.plan, workload, stages.dense)


@dataclass(frozen=True)
class Point:
    workers: int
    step_ms: float
    samples_per_second: float


def scaling(simulator: Simulator, program: Program, plan: Path | None = None) -> list[Point]:
    """Estimates a step at each power of two of workers, keeping each worker's samples."""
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
