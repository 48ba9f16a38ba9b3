"""Estimates a program's step on a cluster, and how it scales, perhaps from measurements."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc.compiler import proved_plan
from nestc.scheduler import settings_for
from nestc.simulator.calibration import Calibration
from nestc.simulator.costs import Costs, work_from
from nestc.simulator.events import Phase, Resource, Work, run
from nestc.simulator.memory import DoesNotFit, Memory, memory_of
from nestc.simulator.stages import Cost, Stages
from nestc.workload import Workload, dense_size
from nestc_codegen.lower import lower
from nestc_dsl.program import Program
from nestc_runtime.job.findings import Probe, Survey
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.plan.timeline.breakdown import Breakdown, breakdown
from nestc_runtime.plan.timeline.model import Timeline


@dataclass(frozen=True)
class Estimate:
    timeline: Timeline
    steady: range  # the timeline's batches once the pipeline has settled
    busy: Mapping[Resource, float]  # milliseconds of each step
    memory: Memory | None = None

    @cached_property
    def breakdown(self) -> Breakdown:
        return breakdown(self.timeline, self.steady)

    @property
    def step_ms(self) -> float:
        return self.breakdown.step_ms

    @property
    def limit(self) -> Resource | None:
        """The busiest resource: no schedule can make a step shorter than its time."""
        return max(self.busy, key=self.busy.__getitem__, default=None)

    def to_json(self) -> dict[str, object]:
        memory = {"memory": self.memory.to_json()} if self.memory else {}
        return {**self.breakdown.to_json(), "limit": self.limit, "busy_ms": self.busy, **memory}


@dataclass(frozen=True)
class Simulator:
    """What is known of the machines and the data."""

    cluster: Cluster = DEFAULT_CLUSTER
    survey: Survey | None = None
    calibration: Calibration | None = None

    def predict(self, program: Program, plan_path: Path | None = None) -> Estimate:
        """Raises `Refuted` unless the plan is proved, and `DoesNotFit` unless it fits."""
        stages = self.stages(program, plan_path)
        memory = memory_of(stages)
        memory.check(self.cluster)
        work = {operation: self._phases(operation, c) for operation, c in stages.costs().items()}
        return replace(predict(stages.plan, work), memory=memory)

    def from_costs(self, program: Program, costs: Costs, plan_path: Path | None = None) -> Estimate:
        stages = self.stages(program, plan_path)
        return predict(stages.plan, work_from(costs, stages.plan, stages.workload.tables))

    def stages(self, program: Program, plan_path: Path | None = None) -> Stages:
        settings = settings_for(program, self.cluster)
        plan, _ = proved_plan(program, settings, plan_path)
        spec = lower(settings.placed(program, plan))
        samples = -(-program.train.batch // self.cluster.workers)
        workload = Workload(spec, self.cluster, samples, self.survey)
        return Stages(plan, workload, dense_size(program, workload))

    def calibrated(self, probed: Program, probe: Probe) -> Self:
        """A simulator with the speeds that a real run of `probed` showed."""
        stages, there = self.stages(probed), replace(self.cluster, workers=probe.ranks)
        workloads = (
            replace(stages.workload, cluster=there, samples=t.samples) for t in probe.timings
        )
        modelled = [Stages(stages.plan, workload, stages.dense).costs() for workload in workloads]
        return replace(self, calibration=Calibration.of(probe, modelled))

    def on_links_of(self, probe: Probe) -> Self:
        """A simulator whose workers are all joined by the link that the run measured, if any."""
        if probe.link_gb_s is None or probe.latency_us is None:
            return self
        apart = replace(self.cluster, workers_per_host=1, latency_us=probe.latency_us)
        return replace(self, cluster=replace(apart, inter_host_gb_s=probe.link_gb_s))

    def _phases(self, operation: Operation, cost: Cost) -> list[Phase]:
        if self.calibration is None:
            return cost.phases(self.cluster.launch_us)
        return self.calibration.phases(operation, cost)


def predict(plan: Plan, work: Work) -> Estimate:
    busy: dict[Resource, float] = defaultdict(float)
    for phases in work.values():
        for phase in phases:
            for resource, ms in phase.items():
                busy[resource] += ms
    timed = run(plan, work)
    return Estimate(timed.timeline, timed.steady, {r: ms for r, ms in busy.items() if ms})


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
