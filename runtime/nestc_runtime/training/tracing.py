"""Records when each operation of a training run starts and ends, on every rank."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nestc_runtime.devices.base import Device, Mark
from nestc_runtime.distributed.network import Network
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.plan.timeline.breakdown import Breakdown, breakdown
from nestc_runtime.plan.timeline.model import Span, Timeline

KEPT_STEPS = 100  # the last ones, so that a long run's trace stays small
_CLOCK_ROUNDS = 9


@dataclass
class Trace:
    """Empty until its `with` block ends."""

    timeline: Timeline

    @property
    def summary(self) -> Breakdown:
        return breakdown(self.timeline)


class Recorder:
    def __init__(self, plan: Plan, device: Device, first_step: int) -> None:
        self._plan, self._device, self._first_step = plan, device, first_step
        leads = [operation.lead for operation in plan.operations]
        kept = len(leads) * (KEPT_STEPS + 2 * (max(leads) - min(leads) + 1))
        self._records: deque[tuple[Operation, int, Mark, Mark, float]] = deque(maxlen=kept)

    @contextmanager
    def span(self, operation: Operation, step: int) -> Iterator[None]:
        """Called on the operation's own stream."""
        start, running = self._device.mark(), time.thread_time()
        yield
        running = time.thread_time() - running
        self._records.append((operation, step, start, self._device.mark(), running))

    def gather(self, network: Network, steps: int) -> Timeline:
        """A collective, once the run has drained with that many steps trained."""
        operations = self._plan.operations
        number = {operation: place for place, operation in enumerate(operations)}
        kept, now = range(max(self._first_step, steps - KEPT_STEPS), steps), _common_now(network)
        # Work that was done ahead is done again after an `evaluate`; the later one was used.
        lines = {
            (operation, step): [number[operation], step, start() - now, end() - now, running]
            for operation, step, start, end, running in self._records
            if step in kept
        }
        own = torch.tensor(list(lines.values()), dtype=torch.float64).view(-1, 5)
        ranks = [part.tolist() for part in network.all_gather(own)]
        zero = min((line[2] for part in ranks for line in part), default=0)
        spans = (
            Span(rank, operations[int(n)], int(step), _ms(start - zero), _ms(end - zero), _ms(cpu))
            for rank, part in enumerate(ranks)
            for n, step, start, end, cpu in part
        )
        return Timeline(self._plan, tuple(spans), measured=True)


def _common_now(network: Network) -> float:
    """One moment, on this rank's clock. Ranks leave a small collective at about the same time."""
    exits = []
    for _ in range(_CLOCK_ROUNDS):
        network.all_gather(torch.zeros(1))
        exits.append(time.perf_counter())
    clocks = network.all_gather(torch.tensor(exits, dtype=torch.float64))
    return float(clocks[0][-1] + (clocks[network.rank] - clocks[0]).median())


def _ms(seconds: float) -> float:
    return 1000 * seconds
