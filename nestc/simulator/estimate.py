"""The one cost model: from what each operation costs to the resources that it holds, and a step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc.simulator.calibration import Calibration
from nestc.simulator.events import Phase, Resource, Work, run
from nestc.simulator.memory import Memory
from nestc.simulator.network import moving
from nestc.simulator.stages import Cost, Stages
from nestc.workload import Workload
from nestc_runtime.job.tasks import Survey
from nestc_runtime.plan import Kind, Operation, Plan
from nestc_runtime.plan.timeline.breakdown import Breakdown, breakdown
from nestc_runtime.plan.timeline.model import Timeline
from nestc_runtime.spec import Spec

_BUCKETS_SHARE = 1 / 4  # of a dense pass: what is left of it once most weights have their gradient


@dataclass(frozen=True)
class CostModel:
    """What is known of the machines and the data."""

    cluster: Cluster = DEFAULT_CLUSTER
    survey: Survey | None = None
    calibration: Calibration | None = None

    def workload(self, spec: Spec) -> Workload:
        return Workload(spec, self.cluster, -(-spec.batch // self.cluster.workers), self.survey)

    def work(self, stages: Stages) -> Work:
        work = {each: self._phases(each, cost) for each, cost in stages.costs().items()}
        return _with_buckets(work, stages.plan) if self.cluster.device == "cpu" else work

    def _phases(self, operation: Operation, cost: Cost) -> list[Phase]:
        if self.calibration is not None:
            return self.calibration.phases(operation, cost)
        if self.cluster.device == "cpu":
            return _on_a_cpu(cost, self.cluster)
        return _on_an_accelerator(cost, self.cluster)


def _on_an_accelerator(cost: Cost, cluster: Cluster) -> list[Phase]:
    local = [(Resource.CPU, cost.launches * cluster.launch_us / 1000), *cost.local.items()]
    return [{resource: ms} for resource, ms in [*local, (Resource.NETWORK, cost.transfer.ms)]]


def _on_a_cpu(cost: Cost, cluster: Cluster) -> list[Phase]:
    """One core computes, copies and serves the sockets. Only the wire and a disk can be hidden."""
    starting = (cost.launches * cluster.launch_us + cost.handoffs * cluster.handoff_us) / 1000
    working = sum(ms for r, ms in cost.local.items() if r not in (Resource.DISK, Resource.BUS))
    messages, size = cost.transfer.messages, cost.transfer.bytes
    sockets = messages * cluster.socket_us / 1000 + moving(size, cluster.socket_gb_s)
    return [
        {Resource.DISK: cost.local.get(Resource.DISK, 0)},
        {Resource.CPU: starting + working},
        {Resource.NETWORK: cost.transfer.ms, Resource.CPU: sockets},
    ]


def _with_buckets(work: Work, plan: Plan) -> Work:
    """A CPU's all-reduce, on a stream of its own, starts on the wire before the last pass ends."""
    last = max(plan.of_kind(Kind.DENSE), key=lambda dense: dense.number or 0)
    summing = plan.of_kind(Kind.ALLREDUCE)[0]
    if summing.stream == last.stream or plan.of_kind(Kind.NORM):
        return work
    *local, on_the_wire = work[summing]
    whole = busy_ms({last: work[last]})
    early = min(on_the_wire[Resource.NETWORK], _BUCKETS_SHARE * sum(whole.values()))
    before = {resource: (1 - _BUCKETS_SHARE) * ms for resource, ms in whole.items()}
    during = {resource: _BUCKETS_SHARE * ms for resource, ms in whole.items()}
    rest = {**on_the_wire, Resource.NETWORK: on_the_wire[Resource.NETWORK] - early}
    return {**work, last: [before, during | {Resource.NETWORK: early}], summing: [*local, rest]}


@dataclass(frozen=True)
class Estimate:
    timeline: Timeline
    steady: range  # the timeline's batches once the pipeline has settled
    busy: Mapping[Resource, float]  # milliseconds of each step
    memory: Memory | None = None

    @cached_property
    def breakdown(self) -> Breakdown:
        return breakdown(self.timeline, self.steady)

    @cached_property
    def step_ms(self) -> float:
        return self.breakdown.step_ms

    @property
    def limit(self) -> Resource | None:
        """The busiest resource: no schedule can make a step shorter than its time."""
        return max(self.busy, key=self.busy.__getitem__, default=None)

    def to_json(self) -> dict[str, object]:
        memory = {"memory": self.memory.to_json()} if self.memory else {}
        return {**self.breakdown.to_json(), "limit": self.limit, "busy_ms": self.busy, **memory}


def predict(plan: Plan, work: Work) -> Estimate:
    timed = run(plan, work)
    return Estimate(timed.timeline, timed.steady, busy_ms(work))


def busy_ms(work: Work) -> dict[Resource, float]:
    """A step's time on each resource that it uses."""
    busy: dict[Resource, float] = defaultdict(float)
    for phases in work.values():
        for phase in phases:
            for resource, ms in phase.items():
                busy[resource] += ms
    return {resource: ms for resource, ms in busy.items() if ms}
