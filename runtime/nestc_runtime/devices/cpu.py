"""Streams as threads. They overlap because kernels, torch and gloo all release the GIL."""

import threading
from queue import SimpleQueue

import torch

from nestc_runtime.core import internals
from nestc_runtime.devices.base import Device, Event, Work


class ThreadEvent:
    """A lock that is held until the event passes. It costs a fraction of a `threading.Event`."""

    def __init__(self) -> None:
        self._pending = threading.Lock()
        self._pending.acquire()
        self.set = self._pending.release

    def synchronize(self) -> None:
        with self._pending:
            pass


class ThreadStream:
    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        # A daemon, so that a rank which is stuck on a silent peer can still exit.
        self._thread = threading.Thread(target=self._serve, name=f"nestc-{name}", daemon=True)
        self._thread.start()

    def wait(self, event: Event) -> None:
        self.run(event.synchronize)

    def run(self, work: Work) -> None:
        if internals.is_profiling():  # torch's profiler sees only the thread that started it
            self.record().synchronize()
            work()
        else:
            self._queue.put(work)

    def record(self) -> ThreadEvent:
        event = ThreadEvent()
        self._queue.put(event.set)
        return event

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for work in iter(self._queue.get, None):
            work()


class CallerStream:
    """Runs work at once, on the caller's thread, so every event has passed when it is recorded.

    The caller's torch modes must not reach the work, so under any it waits for one of `threads`.
    """

    def __init__(self, threads: Device) -> None:
        self._threads, self._passed = threads, ThreadEvent()
        self._passed.set()

    def wait(self, event: Event) -> None:
        event.synchronize()

    def run(self, work: Work) -> None:
        if _has_default_modes():
            work()
        else:
            spare = self._threads.stream("spare")
            spare.run(work)
            spare.record().synchronize()

    def record(self) -> ThreadEvent:
        return self._passed


def _has_default_modes() -> bool:
    """Whether this thread is as a new one: no `no_grad`, autocast, default device or other mode."""
    modes = internals.count_function_modes() + internals.count_dispatch_modes()
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_recording and not (modes or internals.is_any_autocast_enabled())


class CpuDevice(Device):
    def __init__(self) -> None:
        self._streams: dict[str, ThreadStream] = {}

    def stream(self, name: str) -> ThreadStream:
        if name not in self._streams:
            self._streams[name] = ThreadStream(name)
        return self._streams[name]

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
