"""The one loop that touches streams and events: wait, run, record."""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from nestc_runtime.devices import Device, Event, Stream
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import HOST, Buffer, Kind, Operation, Plan, Wait, accesses, format_wait
from nestc_runtime.training.engine.progress import Progress

Result = TypeVar("Result")


class EndOfRun(Exception):
    """Raised by all ranks in one operation: neither this batch nor a later one is trained."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


@dataclass(frozen=True)
class Job:
    """An operation on one batch, as a stream sees it."""

    operation: Operation
    batch: int
    perform: Callable[[Operation, int], None]

    def __call__(self) -> None:
        self.perform(self.operation, self.batch)


_Events = deque[tuple[int, Event | None]]
"""An operation's latest events, each with its iteration. One on the host needs none."""


class _Line(NamedTuple):
    """An operation, the events that it waits for, and its own if any other waits for it."""

    operation: Operation
    waits: Sequence[tuple[Wait, _Events]]
    events: _Events | None


class Executor(Generic[Result]):
    """One run of a plan. `perform` does an operation's work; for a yield, it gives the result."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        perform: Callable[[Operation, int], Result | None],
        alone: bool = False,
        only_launches: bool = False,
        before_yield: Kind | None = None,
        progress: Progress | None = None,
    ) -> None:
        """A rank that is `alone` has no collectives to keep in order with the user's.

        `only_launches` says that no operation works on the host or waits for the device.
        Operations of the kind `before_yield` that have been issued are finished at each yield.
        `progress` loosens one of the plan's waits.
        """
        self._plan, self._device, self._perform = plan, device, perform
        self._progress = progress
        self._works_on_caller = only_launches and not device.shares_host_memory
        open_stream = device.launching_stream if only_launches else device.stream
        self._streams = {name: open_stream(name) for name in plan.streams if name != HOST}
        self._collective_streams = [] if alone else self._streams_using(Buffer.NETWORK)
        self._batch_readers = self._streams_using(Buffer.RAW)
        reach = max(max((wait.distance for wait in plan.waits), default=0) + 1, 1)
        awaited: dict[Operation, _Events] = {x.target: deque(maxlen=reach) for x in plan.waits}
        finished = plan.of_kind(before_yield) if before_yield else ()
        self._finished = [awaited.setdefault(x, deque(maxlen=1)) for x in finished]
        loosened = progress.wait if progress else None
        self._lines = [
            _Line(
                x,
                [(w, awaited[w.target]) for w in plan.waits_of(x) if w != loosened],
                awaited.get(x),
            )
            for x in plan.operations
        ]
        self._first_iteration = -max(operation.lead for operation in plan.operations)
        self._end = sys.maxsize  # work on this batch and later ones is skipped
        self._results: list[Result] = []
        self._failure: BaseException | None = None
        self.error: BaseException | None = None
        """Why the run ended before its batches did. The steps before that one are whole."""
        self.interrupt: KeyboardInterrupt | None = None
        """A Ctrl-C that came in the middle of a step, held back until the step is whole."""

    def run(self) -> Generator[Result, None, None]:
        """Closing it at a yield finishes the batches yielded so far, and abandons the rest."""
        last_lead = min(operation.lead for operation in self._plan.operations)
        self._follow_caller(self._streams.values())
        for iteration in count(self._first_iteration):
            if iteration + last_lead >= self._end:
                break
            for line in self._lines:
                self._issue(line, iteration)
                if self._results:
                    try:
                        yield from self._hand_over(self._results.pop())
                    except GeneratorExit:
                        # Another rank may have begun a collective that is still queued here.
                        self._synchronize()
                        self._end = min(self._end, iteration + line.operation.lead + 1)
                        self.error = None
        self.settle()

    @contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Where stages run on the caller's thread, Ctrl-C would otherwise land inside one."""
        is_exposed = self._works_on_caller and threading.current_thread() is threading.main_thread()
        if not (is_exposed and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: self._hold(KeyboardInterrupt()))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def settle(self) -> None:
        """Waits for all that has been issued. At a yield, the run may then go on."""
        self._synchronize()
        if self._failure is not None:
            raise self._failure

    def _hand_over(self, result: Result) -> Generator[Result, None, None]:
        """The user's loop may launch collectives too, which every rank must put in one place."""
        for stream in self._collective_streams:
            self._block_on(partial(self._device.lead_caller, stream))
        for event in filter(None, [events[-1][1] for events in self._finished if events]):
            self._block_on(event.synchronize)
        try:
            yield result
        finally:
            self._follow_caller(self._collective_streams)

    def _issue(self, line: _Line, iteration: int) -> None:
        """While the pipeline fills or drains, the work is skipped but never a wait or a record."""
        operation = line.operation
        job = Job(operation, iteration + operation.lead, self._work)
        events = filter(None, [self._event(*each, iteration) for each in line.waits])
        stream = self._streams.get(operation.stream)
        if stream is None:
            for event in events:
                self._block_on(event.synchronize)
            self._run_on_host(job)
        else:
            for event in events:
                stream.wait(event)
            for work in (
                self._progress.around(operation, job.batch, job) if self._progress else [job]
            ):
                stream.run(work)
        if line.events is not None:
            line.events.append((iteration, stream.record() if stream else None))

    def _run_on_host(self, job: Job) -> None:
        if job.operation.kind is Kind.READ:
            job()
            self._follow_caller(self._batch_readers)  # the batch may be on the device
        elif job.operation.kind is Kind.YIELD:
            job()
        else:
            with self._device.blocking():
                job()

    def _follow_caller(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            self._device.follow_caller(stream)

    def _streams_using(self, buffer: Buffer) -> list[Stream]:
        plan = self._plan
        names = {o.stream for o in plan.operations for a in accesses(o, plan) if a.buffer is buffer}
        return [stream for name, stream in self._streams.items() if name in names]

    def _event(self, wait: Wait, events: _Events, iteration: int) -> Event | None:
        """None if there is nothing left to wait for."""
        wanted = iteration - wait.distance
        if wanted < self._first_iteration:
            return None
        for recorded, event in events:
            if recorded == wanted:
                return event
        raise PlanError(f"`{format_wait(wait)}` is issued before the work that it waits for")

    def _work(self, operation: Operation, batch: int) -> None:
        if not 0 <= batch < self._end:
            return
        try:
            result = self._perform(operation, batch)
        except EndOfRun as end:
            if operation.kind is Kind.YIELD:  # every rank must first do all that it has issued
                self._synchronize()
            self._end, self.error = min(self._end, batch), end.error
        except BaseException as failure:
            self._end, self._failure = -sys.maxsize, self._failure or failure
        else:
            if operation.kind is Kind.YIELD and result is not None:
                self._results.append(result)

    def _synchronize(self) -> None:
        for event in [stream.record() for stream in self._streams.values()]:
            self._block_on(event.synchronize)

    def _block_on(self, wait: Callable[[], None]) -> None:
        try:
            wait()
        except KeyboardInterrupt as interrupt:
            self._hold(interrupt)
            wait()

    def _hold(self, interrupt: KeyboardInterrupt) -> None:
        if self.interrupt is not None:
            raise interrupt  # the user insists
        self.interrupt = interrupt
