"""Users whose ranking requests arrive as MLPerf's LoadGen says, sent with `tritonclient`.

A LoadGen query is one user's visit: the signal at once, and the ranking request a lead later. Its
latency, less that lead, is the ranking's from when it was due, however late the client sent it.
"""

import asyncio
import itertools
import re
import tempfile
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
import tritonclient.http.aio as triton
from aiohttp import ClientError
from tritonclient.utils import InferenceServerException

ITEMS, CANDIDATES, NEW_EVENTS = 100_000, 64, 8
RECENT_USERS = 48  # those who may return
FAILURES = InferenceServerException, ClientError, TimeoutError

_keys = (f"user-{number}" for number in itertools.count())


@dataclass(frozen=True)
class Visit:
    key: str
    events: np.ndarray  # [2, length]: items and actions
    candidates: np.ndarray


class Users:
    def __init__(self, length: int, returning: float, seed: int) -> None:
        self._length, self._returning = length, returning
        self._random = np.random.default_rng(seed)
        self.recent: deque[Visit] = deque(maxlen=RECENT_USERS)

    def next(self, may_return: bool = True) -> Visit:
        random = self._random
        if may_return and self.recent and random.random() < self._returning:
            self.recent.rotate(int(random.integers(len(self.recent))))
            last = self.recent.pop()
            key, added = last.key, self._events(random.integers(1, NEW_EVENTS + 1))
            events = np.concatenate([last.events, added], 1)
        else:
            key, events = next(_keys), self._events(self._length)
        return Visit(key, events, random.integers(ITEMS, size=CANDIDATES))

    async def warm_up(self, client: "Client") -> None:
        """So that there are users to return from the start."""
        for _ in range(round(RECENT_USERS * self._returning)):
            await client.rank(visit := self.next(may_return=False))
            self.recent.append(visit)

    def _events(self, count: int) -> np.ndarray:
        return self._random.integers([[ITEMS], [2]], size=(2, count))


class Client:
    def __init__(self, address: str) -> None:
        self._client = triton.InferenceServerClient(address, conn_limit=1000)

    async def signal(self, visit: Visit) -> None:
        await self._infer(visit, {}, {"prefill": True})

    async def rank(self, visit: Visit) -> dict[str, object]:
        """The response's parameters."""
        return await self._infer(visit, {"candidates": visit.candidates}, None)

    async def close(self) -> None:
        await self._client.close()

    async def _infer(self, visit: Visit, more: dict, parameters: dict | None) -> dict[str, object]:
        inputs = {"history": visit.events[0], "actions": visit.events[1], **more}
        tensors = [
            triton.InferInput(name, [len(values)], "INT64").set_data_from_numpy(values)
            for name, values in inputs.items()
        ]
        headers = {"Nestc-Key": visit.key}
        result = await self._client.infer("ranker", tensors, headers=headers, parameters=parameters)
        return result.get_response()["parameters"]


@dataclass(frozen=True)
class Traffic:
    length: int
    returning: float
    lead: float | None  # seconds from the signal to the ranking; None sends no signal


@dataclass
class Trial:
    length: int
    rate: float  # asked of LoadGen
    p50: float = 0.0
    p99: float = 0.0
    outcomes: Counter[str] = field(default_factory=Counter)
    # The P50, P99 and longest of the client's lag, from when a request was due until it was sent,
    # and of the server's delay, from then until it was answered or refused.
    seconds: dict[str, list[float]] = field(default_factory=dict)


async def run_trial(
    client: Client, traffic: Traffic, rate: float, queries: int, budget: float, seed: int
) -> Trial:
    """For `p50` and `p99`, a request that is refused or fails is held until it is late."""
    loop, trial = asyncio.get_running_loop(), Trial(traffic.length, rate)
    users, lead = Users(traffic.length, traffic.returning, seed), traffic.lead or 0.0
    await users.warm_up(client)
    times = defaultdict(list)

    async def serve_visit(query: int, due: float) -> None:
        visit = users.next()
        signal = loop.create_task(client.signal(visit)) if traffic.lead else None
        await asyncio.sleep(due - time.monotonic())
        times["client's lag"].append((sent := time.monotonic()) - due)
        try:
            found = await client.rank(visit)
            times["answered"].append(time.monotonic() - sent)
            trial.outcomes["late hit" if found["late_tokens"] else str(found["cache"])] += 1
            users.recent.append(visit)
        except FAILURES as error:
            is_refusal = isinstance(error, InferenceServerException) and error.status() == "503"
            trial.outcomes[outcome := "refused" if is_refusal else "failed"] += 1
            times[outcome].append(time.monotonic() - sent)
            await asyncio.sleep(2 * budget)
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])
        await asyncio.gather(*[signal] if signal else [], return_exceptions=True)

    def issue(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            asyncio.run_coroutine_threadsafe(serve_visit(sample.id, time.monotonic() + lead), loop)

    summary = await asyncio.to_thread(_run_loadgen, issue, rate, queries, lead + budget, seed)
    trial.p50, trial.p99 = (_percentile(summary, each) - lead for each in (50, 99))
    trial.seconds = {name: np.percentile(x, [50, 99, 100]).tolist() for name, x in times.items()}
    return trial


def _run_loadgen(issue: object, rate: float, queries: int, latency: float, seed: int) -> str:
    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, int(latency * 1e9)
    settings.min_query_count = settings.max_query_count = queries
    settings.min_duration_ms, settings.schedule_rng_seed = 0, seed
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        logs.log_output.outdir, logs.enable_trace = folder, False
        loadgen.StartTestWithLogSettings(system, library, settings, logs)
        summary = Path(folder, "mlperf_log_summary.txt").read_text()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    return summary


def _percentile(summary: str, percent: int) -> float:
    return int(re.findall(rf"{percent}\.00 percentile latency \(ns\) *: (\d+)", summary)[0]) / 1e9
