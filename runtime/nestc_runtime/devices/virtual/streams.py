"""Hostile streams: work is put off, then run in a seeded order that only the waits constrain."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nestc_runtime.devices.accelerator import Guarded, Launch
from nestc_runtime.devices.base import Device, Event, Work
from nestc_runtime.errors import PlanError

# A fair choice at every turn would almost never let one stream fall far behind. So the streams
# are ranked, the first that can run does, and the ranking changes only now and then.
RERANK_CHANCE = 0.03
# How often work runs as soon as it is issued, and so perhaps ahead of older work elsewhere.
EAGER_CHANCE = 0.2


@dataclass
class VirtualEvent:
    device: "HostileStreams"
    passed: bool = False

    def synchronize(self) -> None:
        while not self.passed:
            if not self.device.run_next():
                raise PlanError("deadlock: every stream is waiting for another")


@dataclass(frozen=True)
class _Wait:
    event: VirtualEvent


class VirtualStream:
    def __init__(self, device: "HostileStreams") -> None:
        self._device = device
        self._queue: deque[Work | VirtualEvent | _Wait] = deque()

    def wait(self, event: Event) -> None:
        assert isinstance(event, VirtualEvent)
        self._queue.append(_Wait(event))

    def run(self, work: Work) -> None:
        self._queue.append(work)
        if _work_in(work) is not None:
            self._device.issued()

    def record(self) -> VirtualEvent:
        event = VirtualEvent(self._device)
        self._queue.append(event)
        return event

    @property
    def can_advance(self) -> bool:
        if not self._queue:
            return False
        head = self._queue[0]
        return head.event.passed if isinstance(head, _Wait) else True

    def advance(self) -> None:
        head = self._queue.popleft()
        if isinstance(head, VirtualEvent):
            head.passed = True
        elif callable(head):
            # A real stream has a thread of its own, which the caller's modes do not reach.
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                head()


def _work_in(item: object) -> Work | None:
    return item.work.work if isinstance(item, Guarded) and isinstance(item.work, Launch) else None


class HostileStreams(Device):
    """Stands in for an accelerator's host threads. `choose` picks among those that can move."""

    def __init__(
        self, seed: int, choose: Callable[[Sequence[VirtualStream]], VirtualStream]
    ) -> None:
        self._random, self._choose = random.Random(seed), choose
        self._streams: dict[str, VirtualStream] = {}
        self._ranking: list[VirtualStream] = []

    def stream(self, name: str) -> VirtualStream:
        if name not in self._streams:
            self._streams[name] = VirtualStream(self)
            self._ranking.append(self._streams[name])
            self._random.shuffle(self._ranking)
        return self._streams[name]

    def close(self) -> None:
        self._streams.clear()
        self._ranking.clear()

    def issued(self) -> None:
        while self._random.random() < EAGER_CHANCE and self.run_next():
            pass

    def run_next(self) -> bool:
        """Advances one stream by one item. False if none can move."""
        if self._random.random() < RERANK_CHANCE:
            self._random.shuffle(self._ranking)
        ready = [stream for stream in self._ranking if stream.can_advance]
        if ready:
            self._choose(ready).advance()
        return bool(ready)
