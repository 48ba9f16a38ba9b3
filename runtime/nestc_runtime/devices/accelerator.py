"""Every accelerator: each stream of the plan is a stream of the device, fed by a host thread.

Where stages work on the host or wait for the device, each stream has a thread of its own, so that
none holds up another. Where they only launch, the caller's thread feeds all the streams, since
passing the GIL between cores is slow. A wait has two halves: the thread waits until the earlier
work is launched, and then the device's stream until it is done.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.devices.base import Device, Event, KernelSet, Mark, Result, Stream, Work
from nestc_runtime.devices.cpu import CallerStream, CpuDevice
from nestc_runtime.devices.indexing import DeviceBackend, TritonBackend
from nestc_runtime.devices.vendors import DeviceEvent, DeviceStream, Driver
from nestc_runtime.errors import DeviceError

# A driver tells the time between two events as a float32: to 1 µs after 10 s, to 4 ms after 10 h.
_ORIGIN_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """Work, and the device's stream that its kernels go to."""

    driver: Driver
    stream: DeviceStream
    work: Work

    def __call__(self) -> None:
        with self.driver.stream(self.stream):
            self.work()


class AcceleratorEvent:
    launched: Event
    done: DeviceEvent | None = None  # set before `launched` passes, unless the device has failed

    def __init__(self, stream: "AcceleratorStream") -> None:
        self.stream = stream

    def synchronize(self) -> None:
        self.launched.synchronize()
        if self.done is None:
            failure = self.stream.failure
            raise DeviceError(f"the device has failed: {failure}") from failure
        self.done.synchronize()


class AcceleratorStream:
    def __init__(
        self, driver: Driver, location: torch.device, stream: DeviceStream, thread: Stream
    ) -> None:
        self._driver, self._stream, self._thread = driver, stream, thread
        self.failure: Exception | None = None
        self._call(partial(driver.set_device, location))

    def wait(self, event: Event) -> None:
        assert isinstance(event, AcceleratorEvent)
        if event.stream._thread is not self._thread:
            self._thread.wait(event.launched)  # a device ignores an event that is not yet recorded
        self._call(lambda: None if event.done is None else self._stream.wait_event(event.done))

    def wait_on_device(self, event: DeviceEvent) -> None:
        self._call(partial(self._stream.wait_event, event))

    def run(self, work: Work) -> None:
        self._call(Launch(self._driver, self._stream, work))

    def record(self) -> AcceleratorEvent:
        event = AcceleratorEvent(self)

        def record() -> None:
            event.done = self._stream.record_event()

        self._call(record)
        event.launched = self._thread.record()
        return event

    def _call(self, work: Work) -> None:
        self._thread.run(Guarded(self, work))


@dataclass(frozen=True)
class Guarded:
    """After a fault, every call to a driver raises. The thread must live to report it."""

    stream: AcceleratorStream
    work: Work

    def __call__(self) -> None:
        try:
            if self.stream.failure is None:
                self.work()
        except Exception as failure:
            self.stream.failure = failure


class Accelerator(Device):
    kernels: KernelSet = "triton"
    indexing: DeviceBackend
    shares_host_memory = False

    def __init__(
        self, driver: Driver, location: torch.device, backend: str, threads: Device | None = None
    ) -> None:
        """`threads` provides the host's side of each stream."""
        self.driver, self.location, self.backend = driver, location, backend
        self._threads = threads or CpuDevice()
        self._caller = CallerStream(self._threads)
        self._by_name: defaultdict[str, DeviceStream] = defaultdict(
            partial(driver.Stream, location)
        )
        self._streams: dict[tuple[str, Stream], AcceleratorStream] = {}  # by stream and thread
        driver.set_device(location)
        self._idle = driver.Stream(location)
        self._origin = self._now()
        self._intake = driver.Stream(location)
        self._retired = threading.local()
        # Ascend's Triton has no `where` on int64, and no `%` beyond 24 bits.
        in_triton = self.kernels == "triton" and backend != "hccl"
        self.indexing = (TritonBackend if in_triton else DeviceBackend)(driver, location)

    def stream(self, name: str) -> AcceleratorStream:
        return self._fed_by(name, self._threads.stream(name))

    def launching_stream(self, name: str) -> AcceleratorStream:
        return self._fed_by(name, self._caller)

    def close(self) -> None:
        self._streams.clear()
        self._by_name.clear()
        self._threads.close()

    def mark(self) -> Mark:
        if time.perf_counter() - self._origin[1] > _ORIGIN_SECONDS:
            self._origin = self._now()
        (origin, origin_seconds), event = self._origin, self._timed_event(self.current)

        def seconds() -> float:
            event.synchronize()
            return origin_seconds + origin.elapsed_time(event) / 1000

        return seconds

    def empty(self, count: int) -> Tensor:
        """Safe on any stream, as is freeing whatever this stream has waited for the users of.

        The allocator knows only the stream that allocates, so that one is drained.
        """
        memory = torch.empty(count, dtype=torch.float32, device=self.location)
        self.current.synchronize()
        return memory

    def upload(self, tensor: Tensor) -> Tensor:
        return self.indexing.send(tensor)

    def download(self, value: Result) -> Callable[[], Result]:
        def start(tensor: Tensor) -> Tensor:
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            return pinned.copy_(tensor, non_blocking=True)

        arriving, done = map_tensors(start, value), self.current.record_event()

        def arrived() -> Result:
            done.synchronize()
            return arriving

        return arrived

    @contextmanager
    def receiving(self) -> Iterator[Callable[[Tensor], Tensor | None]]:
        """Pinned tensors go by a stream of their own, so that the host waits for nothing else."""
        callers, sent = self.current, []

        def receive(tensor: Tensor) -> Tensor | None:
            with self.driver.stream(callers):
                if tensor.device == self.location:
                    return tensor.clone()
                if not (tensor.is_cpu and tensor.is_pinned()):
                    return None
                with self.driver.stream(self._intake):
                    sent.append(self.indexing.send(tensor))
                    return sent[-1]

        try:
            yield receive
        finally:
            if sent:
                self._intake.record_event().synchronize()

    def retire(self, value: object) -> None:
        """The allocator would reuse the memory as soon as the stream that made it could."""
        waiting = vars(self._retired).setdefault("values", deque())
        waiting.append((self.current.record_event(), value))
        while waiting and waiting[0][0].query():
            waiting.popleft()

    @property
    def current(self) -> DeviceStream:
        """The stream that this thread launches on."""
        return self.driver.current_stream(self.location)

    @contextmanager
    def blocking(self) -> Iterator[None]:
        with self.driver.stream(self.current):
            yield
            self.current.synchronize()

    def lead_caller(self, stream: Stream) -> None:
        """NCCL and HCCL need one order of collectives over all of a device's communicators."""
        if self.backend == "gloo":
            return
        event = stream.record()
        assert isinstance(event, AcceleratorEvent)
        event.launched.synchronize()
        if event.done is not None:
            self.current.wait_event(event.done)

    def follow_caller(self, stream: Stream) -> None:
        assert isinstance(stream, AcceleratorStream)
        stream.wait_on_device(self.current.record_event())

    def _fed_by(self, name: str, thread: Stream) -> AcceleratorStream:
        if (name, thread) not in self._streams:
            self._streams[name, thread] = AcceleratorStream(
                self.driver, self.location, self._by_name[name], thread
            )
        return self._streams[name, thread]

    def _now(self) -> tuple[DeviceEvent, float]:
        """One moment, on the device's clock and on the host's."""
        event = self._timed_event(self._idle)
        event.synchronize()
        return event, time.perf_counter()

    def _timed_event(self, stream: DeviceStream) -> DeviceEvent:
        event = self.driver.Event(enable_timing=True)
        event.record(stream)
        return event
