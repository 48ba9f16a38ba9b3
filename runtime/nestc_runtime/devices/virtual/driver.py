"""Stands in for `torch.cuda`. Kernels run at once, but the host learns so only by waiting.

Each stream keeps a clock of how far it has waited for every other, and so does the host. Until the
host's clock has passed a copy, a pinned result holds rubbish and a pinned source is in use.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.internals import without_function_modes
from nestc_runtime.devices.vendors import DeviceEvent, DeviceStream
from nestc_runtime.devices.virtual.memory import SeparateMemory, report

Clock = Counter["ClockedStream"]


class ClockedEvent:
    def __init__(self, driver: "VirtualDriver") -> None:
        self._driver, self._seconds = driver, 0.0
        self.clock: Clock = Counter()

    def record(self, stream: "ClockedStream") -> None:
        stream.clock[stream] += 1
        self.clock, self._seconds = stream.clock.copy(), time.perf_counter()

    def elapsed_time(self, later: "ClockedEvent") -> float:
        return float(np.float32(1000 * (later._seconds - self._seconds)))

    def query(self) -> bool:
        """A device may be as slow as the host's waits allow."""
        return self.clock <= self._driver.known

    def synchronize(self) -> None:
        self._driver.wait("an event", self)


class ClockedStream:
    def __init__(self, driver: "VirtualDriver") -> None:
        self._driver = driver
        self.clock: Clock = Counter()

    def record_event(self) -> ClockedEvent:
        event = ClockedEvent(self._driver)
        event.record(self)
        return event

    def wait_event(self, event: DeviceEvent) -> None:
        assert isinstance(event, ClockedEvent)
        self.clock |= event.clock

    def synchronize(self) -> None:
        self._driver.wait("a stream")


@dataclass(frozen=True)
class _Copy:
    done: ClockedEvent
    pinned: Tensor
    arriving: Tensor | None  # None for a copy to the device


class _Thread(threading.local):
    stream: ClockedStream | None = None
    waits: tuple[str, ...] = ()


class VirtualDriver:
    memory: Callable[[Any], SeparateMemory] = SeparateMemory

    def __init__(self) -> None:
        self._default = ClockedStream(self)
        self._thread, self._lock = _Thread(), threading.Lock()
        self._copies: list[_Copy] = []
        self.known: Clock = Counter()
        """How far the host knows each stream to have got."""

    def Stream(self, device: torch.device) -> ClockedStream:
        return ClockedStream(self)

    def Event(self, enable_timing: bool) -> ClockedEvent:
        return ClockedEvent(self)

    @contextmanager
    def stream(self, stream: DeviceStream) -> Iterator[None]:
        assert isinstance(stream, ClockedStream)
        outer, self._thread.stream = self._thread.stream, stream
        try:
            with self.memory(self) if outer is None else nullcontext():
                yield
        finally:
            self._thread.stream = outer

    def current_stream(self, device: torch.device | None = None) -> ClockedStream:
        return self._thread.stream or self._default

    def set_device(self, device: torch.device) -> None:
        """There is only one."""

    def take_waits(self) -> tuple[str, ...]:
        """What has made this thread wait for the device, since the last call."""
        waits, self._thread.waits = self._thread.waits, ()
        return waits

    def wait(self, cause: str, event: ClockedEvent | None = None) -> None:
        """For that event, or else for all of this stream. Work known to be done is no wait."""
        event = event or self.current_stream().record_event()
        with self._lock, without_function_modes():
            if event.query():
                return
            self._thread.waits = (*self._thread.waits[-99:], cause)
            clock = self.known = self.known | event.clock
            for copy in self._copies:
                if copy.arriving is not None and copy.done.clock <= clock:
                    copy.pinned.copy_(copy.arriving)
            self._copies = [copy for copy in self._copies if not copy.done.clock <= clock]

    def start_copy(self, pinned: Tensor, arriving: Tensor | None) -> None:
        """From pinned memory or, given what is arriving, into it."""
        copy = _Copy(self.current_stream().record_event(), pinned, arriving)
        with self._lock:
            reused = any(other.pinned.data_ptr() == pinned.data_ptr() for other in self._copies)
            self._copies.append(copy)
        if reused:
            report("a pinned buffer is used again, but the host has not waited for its last copy")
