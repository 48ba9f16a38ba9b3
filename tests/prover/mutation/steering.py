"""Forces an order on the real executor, and watches what its operations then do."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from nestc_runtime.devices import Device, VirtualDevice
from nestc_runtime.devices.virtual.streams import HostileStreams
from nestc_runtime.training.engine.executor import Job


class Deadlock(Exception):
    """The ranks have entered different collectives."""


class HostileHost(HostileStreams):
    """The virtual device's scheduler and poison, six times quicker for having one memory."""

    recycle = VirtualDevice.recycle

    def __init__(self, seed):
        super().__init__(seed, choose=lambda ready: ready[0])

    def stream(self, name):
        stream = super().stream(name)

        def run(job):
            stream.run(job)
            self.issued()

        return SimpleNamespace(wait=stream.wait, run=run, record=stream.record)


@dataclass(eq=False)
class _Queued:
    job: Job
    after: tuple["_Queued", ...]
    done: bool = False


@dataclass(frozen=True)
class _Event:
    device: "SteeredDevice"
    after: tuple[_Queued, ...]

    def synchronize(self):
        while not all(queued.done for queued in self.after):
            self.device.run_next(even_if_held=True)


@dataclass
class _Stream:
    device: "SteeredDevice"
    after: tuple[_Queued, ...] = ()

    def wait(self, event):
        self.after += event.after

    def run(self, job):
        self.after = (_Queued(job, self.after),)
        self.device.queue += self.after
        while self.device.run_next():
            pass

    def record(self):
        return _Event(self.device, self.after)


class SteeredDevice(Device):
    """Runs work as it is issued, but holds back each job of `order` until those before it ran."""

    recycle = VirtualDevice.recycle

    def __init__(self, order):
        self._order, self._streams, self._memory = list(order), {}, []
        self.queue = []
        self.done = []  # the jobs of `order`, as they ran
        self.changed = defaultdict(set)  # by each of them: addresses in the plan's buffers

    def stream(self, name):
        return self._streams.setdefault(name, _Stream(self))

    def close(self):
        self._streams.clear()

    def empty(self, count):
        self._memory.append(super().empty(count))
        return self._memory[-1]

    def run_next(self, even_if_held=False):
        ready = [queued for queued in self.queue if all(other.done for other in queued.after)]
        free = [queued for queued in ready if not self._is_held(queued.job)]
        for queued in free or (ready if even_if_held else ()):
            self.queue.remove(queued)
            queued.job()
            queued.done = True
            return True
        return False

    def watch(self, job, run):
        """All work passes through here, the host's too."""
        if job not in self._order:
            return run()
        self.done.append(job)
        before = [memory.view(torch.int32).clone() for memory in self._memory]
        result = run()
        for old, memory in zip(before, self._memory, strict=False):
            places = (old != memory.view(torch.int32)).nonzero()[:, 0]
            self.changed[job].update((memory.data_ptr() + 4 * places).tolist())
        return result

    def _is_held(self, work):
        job = (work.operation, work.batch)
        return job in self._order and self._order.index(job) > len(self.done)


class Rendezvous:
    """Sees that two ranks are about to block on each other, so that no test waits for gloo to."""

    def __init__(self):
        self._changed, self._entered, self._gone = threading.Condition(), ([], []), set()

    def enter(self, rank, collective):
        own, other = self._entered[rank], self._entered[1 - rank]
        with self._changed:
            own.append(collective)
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(other) >= len(own) or 1 - rank in self._gone)
            if other[len(own) - 1 : len(own)] != [collective]:
                raise Deadlock(collective)

    def leave(self, rank):
        with self._changed:
            self._gone.add(rank)
            self._changed.notify_all()
