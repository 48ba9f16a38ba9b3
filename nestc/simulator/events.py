"""Discrete-event timing of a plan on one worker. It knows nothing of what an operation does."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.plan.timeline.model import Span, Timeline, predecessors

_WINDOW = 12  # iterations over which a run is judged steady: any period that divides it is exact
_MAX_SPANS = 20_000
_TOLERANCE = 1e-6


class Resource(StrEnum):
    COMPUTE = "compute"
    NETWORK = "network"
    CPU = "cpu"
    BUS = "bus"
    DISK = "disk"
    HOST_MEMORY = "host memory"
    DEVICE_MEMORY = "device memory"


Phase = Mapping[Resource, float]
"""Milliseconds on each resource, if nothing else used it. They run at once, and all must end."""

Work = Mapping[Operation, Sequence[Phase]]
"""Each operation's phases, which run in turn. Those that use one resource share it evenly."""


@dataclass(frozen=True)
class Run:
    timeline: Timeline
    steady: range  # the batches after the pipeline has settled


def run(plan: Plan, work: Work) -> Run:
    """Simulates for as long as it takes every operation to repeat at the same pace."""
    leads = [operation.lead for operation in plan.operations]
    depth = max(leads) - min(leads) + 1
    batches = 2 * depth + _WINDOW
    while True:
        # Later batches keep the pipeline full, since one that drains has less to do.
        timeline = Timeline(plan, tuple(_Simulation(plan, work, batches + depth).spans()))
        steady = range(batches - _WINDOW, batches)
        if _is_steady(timeline, steady) or 2 * len(timeline.spans) > _MAX_SPANS:
            return Run(timeline, steady)
        batches *= 2


def _is_steady(timeline: Timeline, steps: range) -> bool:
    def elapsed(operation: Operation) -> float:
        first, last = (timeline.find(0, operation, b) for b in (steps.start - 1, steps[-1]))
        assert first and last
        return last.end - first.end

    paces = list(map(elapsed, timeline.plan.operations))
    return math.isclose(min(paces), max(paces), rel_tol=_TOLERANCE)


@dataclass(eq=False)
class _Job:
    operation: Operation
    batch: int
    phases: deque[Phase]
    followers: list["_Job"]
    blockers: int = 0
    start: float = 0.0


class _Simulation:
    def __init__(self, plan: Plan, work: Work, batches: int) -> None:
        self._jobs, self._batches = _unrolled(plan, work, batches), batches
        self._now = 0.0
        self._ready = deque(job for job in self._jobs if not job.blockers)
        self._left: dict[_Job, dict[Resource, float]] = {}  # of each running job's phase

    def spans(self) -> Iterator[Span]:
        while self._ready or self._left:
            while self._ready:
                job = self._ready.popleft()
                if job.phases:
                    self._left[job] = dict(job.phases.popleft())
                    continue
                self._release(job)
                if 0 <= job.batch < self._batches:
                    yield Span(0, job.operation, job.batch, job.start, self._now)
            if self._left:
                self._advance()
        if stuck := next((job for job in self._jobs if job.blockers), None):
            raise PlanError(f"the plan deadlocks at {stuck.operation}")

    def _release(self, job: _Job) -> None:
        for follower in job.followers:
            follower.blockers -= 1
            if not follower.blockers:
                follower.start = self._now
                self._ready.append(follower)

    def _advance(self) -> None:
        """Moves time on to the next moment at which some job is done with a resource."""
        users = Counter(resource for left in self._left.values() for resource in left)
        elapsed = min(ms * users[r] for left in self._left.values() for r, ms in left.items())
        self._now += elapsed
        for job, left in list(self._left.items()):
            for resource, ms in list(left.items()):
                left[resource] = ms - elapsed / users[resource]
                if left[resource] <= ms * 1e-12:
                    del left[resource]
            if not left:
                del self._left[job]
                self._ready.append(job)


def _unrolled(plan: Plan, work: Work, batches: int) -> list[_Job]:
    """As in the executor, work on a batch that does not exist is skipped, but not its waits."""
    leads = [operation.lead for operation in plan.operations]
    iterations = range(-max(leads), batches - min(leads))
    jobs: dict[Operation, list[_Job]] = defaultdict(list)
    for operation in plan.operations:
        phases = [phase for phase in work.get(operation, ()) if any(phase.values())]
        for batch in (iteration + operation.lead for iteration in iterations):
            own = phases if 0 <= batch < batches else ()
            jobs[operation].append(_Job(operation, batch, deque(own), []))
    for operation, before in predecessors(plan).items():
        for earlier, distance in before:
            for first, second in zip(jobs[earlier], jobs[operation][distance:], strict=False):
                first.followers.append(second)
                second.blockers += 1
    return [job for alike in jobs.values() for job in alike]
