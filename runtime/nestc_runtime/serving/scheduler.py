"""Chooses the model's next piece of work: rankings first, then pre-inference, then spills.

It runs on the event loop, which alone touches the queue and the cache, and hands each piece to
the runner's thread. A long prefix is computed in slices, so that a ranking waits for one at most.
"""

import asyncio
import bisect
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeVar, TypeVarTuple

from nestc_runtime.batches.columns import Columns
from nestc_runtime.serving.backlog import Backlog, overloaded
from nestc_runtime.serving.cache import Entry, PrefixCache
from nestc_runtime.serving.metrics import Metrics
from nestc_runtime.serving.runner import Outputs, Runner
from nestc_runtime.serving.samples import Histories
from nestc_runtime.serving.settings import Settings
from nestc_runtime.serving.timings import Timings
from nestc_runtime.serving.trigger import Trigger, Verdict
from nestc_runtime.spec import RANK

_SLICE = 0.2  # of the budget: about the longest that a batch or a slice of a prefix takes
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ranking:
    """A request for outputs, from its arrival to its answer."""

    columns: Columns
    outputs: asyncio.Future[Outputs]
    cache: Literal["hit", "reload", "miss", "off"]
    arrived: float
    entry: Entry | None = None  # with none, it is inferred in full
    cached_tokens: int = 0
    late_tokens: int = 0  # of those, how many were still to be computed when it arrived
    seconds: float = 0.0  # that it adds to a batch
    prefix_seconds: float = 0.0
    has_begun: bool = False  # its prefix is being computed
    step: int = 0

    @property
    def estimate(self) -> float:
        return self.seconds + self.prefix_seconds

    @property
    def due(self) -> float:
        """When it would be answered if it had the server to itself."""
        return self.arrived + self.estimate

    @property
    def pass_name(self) -> str:
        return RANK if self.entry else "predict"


class Scheduler:
    def __init__(
        self, runner: Runner, thread: Executor, timings: Timings, settings: Settings
    ) -> None:
        self.runner, self.histories = runner, Histories(runner.spec)
        self.caches = bool(settings.cache and runner.spec.prefixes)
        self._thread, self._timings, self._settings = thread, timings, settings
        on_device = settings.cache if settings.device_cache is None else settings.device_cache
        self._cache = PrefixCache(settings.cache, on_device, runner.spills)
        self._trigger = Trigger(self._cache, timings, settings)
        self._queue: list[Ranking] = []  # by `due`, so short requests pass long ones, for a while
        self._backlog = Backlog(settings.queue)
        self._turn = asyncio.Lock()  # held for each piece of work, and for a change of weights
        self._wake = asyncio.Event()
        self.metrics = Metrics(self._cache, self._queue.__len__, lambda: self.runner.step)

    def require_room(self) -> None:
        self._backlog.require_room(time.monotonic())

    def signal(self, key: str, sample: Columns) -> Verdict:
        now = time.monotonic()
        self._cache.expire(now)
        self._wake.set()
        return self._trigger.admit(key, self.histories.of(sample), now, self._backlog.seconds)

    def submit(self, key: str | None, columns: Columns) -> Ranking:
        """Cancelling its `outputs` withdraws it."""
        self.require_room()
        outputs = asyncio.get_running_loop().create_future()
        ranking = Ranking(columns, outputs, "miss" if self.caches else "off", time.monotonic())
        if self.caches and key and columns.samples == 1:
            self._find_prefix(key, ranking)
        ranking.seconds = self._timings.samples(ranking.pass_name, columns)
        self._backlog.add(ranking.estimate, ranking.arrived)
        bisect.insort(self._queue, ranking, key=lambda each: each.due)
        self._wake.set()
        return ranking

    async def replace(self, change: Callable[[], Runner]) -> None:
        """Runs `change` between two pieces of work. The runner that it gives then takes over."""
        async with self._turn:
            self.runner = await self._call(change)
            self._cache.forget()
            self._trigger.restart()
            for ranking in self._queue:
                if ranking.entry:
                    ranking.cache, ranking.cached_tokens, ranking.late_tokens = "miss", 0, 0
        self._wake.set()

    async def run(self) -> None:
        while True:
            async with self._turn:
                self._wake.clear()
                worked = await self._work()
            if not worked:
                await self._sleep(self._cache.next_expiry)

    async def _work(self) -> bool:
        """Does the most urgent piece of work, if there is any."""
        self._cache.expire(time.monotonic())
        if self._cache.to_spill and self._cache.must_spill:
            await self._spill(self._cache.to_spill)
        elif self._queue:
            await self._advance(self._queue[0])
        elif entry := self._trigger.next():
            await self._infer_ahead(entry)
        elif self._cache.to_spill:
            await self._spill(self._cache.to_spill)
        else:
            return False
        return True

    def _find_prefix(self, key: str, ranking: Ranking) -> None:
        """A prefix that another request is computing counts as cached, and is computed once."""
        history = self.histories.of(ranking.columns)
        found = self._cache.find(key, history)
        is_coming = found and self._cache.is_live(found)
        ranking.entry = self._cache.acquire(key, history, found)
        if ranking.entry is None:
            return
        if ranking.entry.rankings == 1:
            ranking.prefix_seconds = self._timings.extension(history, ranking.entry.pasts)
        if found:
            ranking.cache = "reload" if found.spilled else "hit"
            ranking.cached_tokens = found.history.length if is_coming else found.computed
            ranking.late_tokens = ranking.cached_tokens - found.computed

    async def _advance(self, first: Ranking) -> None:
        if first.outputs.cancelled():
            self._finish(first)
        elif not first.has_begun and self._backlog.is_overdue(first.arrived, time.monotonic()):
            self._finish(first, overloaded(f"the request waited {self._settings.queue:g} s"))
        elif first.entry and not first.entry.is_ready:
            first.has_begun = True
            try:
                await self._extend(first.entry)
            except Exception as error:
                self._finish(first, error)
        else:
            await self._answer(self._batch(first))

    def _batch(self, first: Ranking) -> list[Ranking]:
        """The first ranking, and those that can share its pass without holding it up for long."""
        room = max(_SLICE * self._settings.budget, self._timings.fixed(first.pass_name))
        batch: list[Ranking] = []
        for ranking in self._queue:
            is_ready = ranking.entry is None or ranking.entry.is_ready
            if ranking.pass_name == first.pass_name and is_ready:
                room -= ranking.seconds
                if batch and room < 0:
                    break
                batch.append(ranking)
        return batch

    async def _answer(self, batch: Sequence[Ranking]) -> None:
        requests = [ranking.columns for ranking in batch]
        pasts = [ranking.entry.pasts for ranking in batch if ranking.entry]
        try:
            if pasts:
                results = await self._call(self.runner.rank, requests, pasts)
            else:
                results = await self._call(self.runner.predict, requests)
        except Exception as error:
            if len(batch) == 1:
                self._finish(batch[0], error)
                return
            for ranking in batch:  # one by one, so that only the request at fault fails
                await self._answer([ranking])
            return
        self.metrics.batches.observe(len(batch))
        for ranking, outputs in zip(batch, results, strict=True):
            self._finish(ranking, outputs)

    def _finish(self, ranking: Ranking, result: Outputs | Exception | None = None) -> None:
        self._queue.remove(ranking)
        was_computed = result is not None and not isinstance(result, Exception)
        self._backlog.remove(ranking.estimate, time.monotonic(), was_computed=was_computed)
        if ranking.entry:
            self._cache.release(ranking.entry)
        ranking.step = self.runner.step
        if result is None or ranking.outputs.cancelled():
            return
        if isinstance(result, Exception):
            ranking.outputs.set_exception(result)
        else:
            ranking.outputs.set_result(result)

    async def _infer_ahead(self, entry: Entry) -> None:
        try:
            await self._extend(entry)
        except Exception as error:  # its ranking will meet the same fault, and report it
            _log.error("error: a prefix could not be inferred ahead: %r", error)
            self._cache.unreserve(entry)

    async def _extend(self, entry: Entry) -> None:
        """Reloads the entry if it has spilled, and computes its next slice."""
        before = entry.computed
        stops = self._timings.stops(entry.history, entry.pasts, _SLICE * self._settings.budget)
        entry.pasts = await self._call(self.runner.extend, entry.history, entry.pasts, stops)
        self.metrics.prefix_tokens.inc(entry.computed - before)
        if entry.spilled:
            entry.spilled = False
            self.metrics.reloads.inc()

    async def _spill(self, entry: Entry) -> None:
        self._cache.note_spilled(entry, await self._call(self.runner.spill, entry.pasts))
        self.metrics.spills.inc()

    async def _sleep(self, until: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if until is None else until - time.monotonic()):
                await self._wake.wait()

    async def _call(
        self, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
