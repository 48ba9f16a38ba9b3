"""The highest rate and the longest history that `nestc serve` holds within a P99. Linux only.

Run it from the repository's root on two idle cores: `python -m benchmarks.serving OUT`. It takes
about seven minutes, and writes serving.json and serving.svg there. docs/serving.md has the method.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.serving.load import Client, Traffic, Trial, Users, run_trial
from nestc.drawing.curves import Spot, curves_svg

PROGRAM = Path(__file__).with_name("ranker.nest")
BUDGET, LEAD = 2.5, 5.0  # in units of T
SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
FULL, FEW, MANY = "full inference", "relay, 10% returning", "relay, 80% returning"
# The share of users who return, whether there is a signal, and the rates searched, times T.
CASES = {
    FULL: (0.0, False, 0.1, 0.4),
    FEW: (0.1, True, 0.4, 1.3),
    MANY: (0.8, True, 1.0, 3.6),
    "lead alone": (0.0, True, 0.4, 1.3),
    "reuse alone, 80% returning": (0.8, False, 0.6, 2.4),
}
OVERLOAD, OVERLOAD_CACHE = 10, 100 * 10**6
HELD = (
    0.52  # times T: the rate that the relay holds with 10% returning, as docs/serving.md gives it
)


class Benchmark:
    def __init__(self, folder: Path, length: int, scale: float) -> None:
        self._checkpoint, self._length, self._scale = folder / "run", length, scale
        self.figures: dict[str, object] = {}
        self.trials: dict[str, list[Trial]] = {}
        self.t = 0.0

    async def run(self) -> None:
        self.figures["predict_ms"] = 1000 * self._time_predict()
        async with self._server("--no-cache") as (client, _):
            self.t = await self._median(client.rank)
            self.figures |= {"t_ms": 1000 * self.t, "budget_ms": 1000 * BUDGET * self.t}
            rates = {FULL: await self._highest_rate(client, FULL, steps=4, seconds=32)}
        budget = "--budget", f"{BUDGET * self.t:f}s"
        async with self._server(*budget) as (client, _):
            self.figures["miss_ms"] = 1000 * await self._median(client.rank)
            self.figures["hit_ms"] = 1000 * await self._median(client.rank, client.rank)
            for case, steps, seconds in zip(
                list(CASES)[1:], (5, 5, 3, 3), (14, 7, 9, 7), strict=True
            ):
                rates[case] = await self._highest_rate(client, case, steps, seconds)
            self.figures["rates"] = rates
            self.figures["longest"] = await self._longest(client, rates[FULL] or 0.1 / self.t)
        await self._overload(rates[FEW] or 1)

    async def overload_alone(self) -> None:
        """It takes the rate that the relay holds from earlier runs, instead of searching for it."""
        self._time_predict()
        async with self._server("--no-cache") as (client, _):
            self.t = await self._median(client.rank)
        self.figures["t_ms"] = 1000 * self.t
        await self._overload(HELD / self.t)

    async def count_work(self) -> None:
        """The server's CPU time for each visit, with one at a time. It needs no idle machine."""
        self._time_predict()
        async with self._server("--no-cache") as (client, server):
            work = {FULL: await self._cpu_ms(client, server, 0.0, signals=False)}
        async with self._server("--admit", "all", "--budget", f"{BUDGET * work[FULL]:f}ms") as pair:
            for case, (returning, signals, *_) in list(CASES.items())[1:]:
                work[case] = await self._cpu_ms(*pair, returning, signals)
            work["a miss"] = await self._cpu_ms(*pair, 0.0, signals=False)
            work["a returning user"] = await self._cpu_ms(*pair, 1.0, signals=False)
        self.figures["cpu_ms"] = work

    async def _cpu_ms(
        self, client: Client, server: psutil.Process, returning: float, signals: bool
    ) -> float:
        users, visits = Users(self._length, returning, 0), self._count(200)
        await users.warm_up(client)
        start = sum(server.cpu_times()[:2])
        for _ in range(visits):
            visit = users.next()
            if signals:
                await client.signal(visit)
            await client.rank(visit)
            users.recent.append(visit)
        return 1000 * (sum(server.cpu_times()[:2]) - start) / visits

    def _time_predict(self) -> float:
        """Saves the weights too. Times do not depend on them, so they are not trained."""
        import torch

        from tests.support.ranks import build

        torch.set_num_threads(1)
        visit, times = Users(self._length, 0, 0).next(), []
        lists = zip(
            ("history", "actions", "candidates"), (*visit.events, visit.candidates), strict=True
        )
        batch = {name: (torch.from_numpy(x), torch.tensor([len(x)])) for name, x in lists}
        with build(PROGRAM.read_text()).Trainer(device="cpu") as trainer:
            trainer.save(self._checkpoint)
            for _ in range(self._count(60)):
                start = time.perf_counter()
                list(trainer.predict([batch]))
                times.append(time.perf_counter() - start)
        gc.freeze()
        return statistics.median(times)

    @asynccontextmanager
    async def _server(self, *options: str) -> AsyncIterator[tuple[Client, psutil.Process]]:
        command = ["taskset", "-c", str(SERVER_CORE), sys.executable, "-m", "nestc", "serve"]
        command += [PROGRAM, "--checkpoint", self._checkpoint, "--port", "0", "--device", "cpu"]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, env=one_thread) as it:
            try:
                client = Client(re.findall(r"http://(\S+)", it.stdout.readline().decode())[0])
                yield client, psutil.Process(it.pid)
                await client.close()
            finally:
                it.terminate()

    async def _median(self, send: Callable[..., Awaitable], *before: Callable) -> float:
        """Of one new user's request at a time."""
        users, times = Users(self._length, 0, 0), []
        for _ in range(self._count(100)):
            visit = users.next()
            for prepare in before:
                await prepare(visit)
            start = time.perf_counter()
            await send(visit)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    async def _highest_rate(self, client: Client, case: str, steps: int, seconds: float) -> float:
        """By bisection, so every trial lies near the limit. It is 0 if none held the budget."""
        returning, signals, low, high = CASES[case]
        traffic = Traffic(self._length, returning, LEAD * self.t if signals else None)
        best = 0.0
        for _ in range(steps):
            middle = math.sqrt(low * high)
            if await self._holds(client, case, traffic, middle / self.t, seconds):
                low, best = middle, middle / self.t
            else:
                high = middle
        return best

    async def _longest(self, client: Client, rate: float) -> int:
        """With 10% returning, at the rate that full inference holds."""
        traffic, longest = Traffic(self._length, 0.1, LEAD * self.t), 0
        for factor in (1.5, 1.75):
            longer = replace(traffic, length=int(factor * self._length))
            if not await self._holds(client, "longer histories", longer, rate, 26):
                break
            longest = longer.length
        return longest

    async def _holds(
        self, client: Client, case: str, traffic: Traffic, rate: float, seconds: float
    ) -> bool:
        budget, done = BUDGET * self.t, self.trials.setdefault(case, [])
        queries = self._count(rate * seconds)
        done.append(trial := await run_trial(client, traffic, rate, queries, budget, len(done) + 1))
        load = f"{traffic.length} events, {rate:.1f}/s = {rate * self.t:.2f} / T"
        print(f"{case}: {load}: P99 {trial.p99 / self.t:.2f} T, {dict(trial.outcomes)}", flush=True)
        return trial.p99 <= budget

    async def _overload(self, held: float) -> None:
        """Ten times the rate that it holds, for ten seconds."""
        traffic, budget = Traffic(self._length, 0.1, LEAD * self.t), BUDGET * self.t
        options = "--budget", f"{budget:f}s", "--cache", str(OVERLOAD_CACHE)
        async with self._server(*options) as (client, server):
            idle, rate = server.memory_info().rss, OVERLOAD * held
            trial = await run_trial(client, traffic, rate, self._count(10 * rate), budget, 1)
            status = Path(f"/proc/{server.pid}/status").read_text()
            peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            after = await run_trial(client, traffic, held / 2, self._count(2 * held), budget, 2)
        memory = {"cache_mb": OVERLOAD_CACHE / 1e6, "idle_mb": idle / 1e6, "peak_mb": peak / 1e6}
        self.figures["overload"] = {"during": _fields(trial), "after": _fields(after), **memory}

    def _count(self, wanted: float) -> int:
        return max(5, round(wanted * self._scale))

    def write(self, folder: Path) -> None:
        trials = {case: list(map(_fields, each)) for case, each in self.trials.items()}
        (folder / "serving.json").write_text(
            json.dumps(self.figures | {"trials": trials}, indent=1)
        )
        budget = 1000 * BUDGET * self.t
        curves = {case: _spots(self.trials[case], 3 * budget) for case in (FULL, FEW, MANY)}
        quantity = f"P99 in ms, against a budget of {budget:.0f}; cut off at {3 * budget:.0f}"
        picture = curves_svg("nestc serve", quantity, "requests a second", curves)
        (folder / "serving.svg").write_text(picture)


def _fields(trial: Trial) -> dict[str, object]:
    return asdict(replace(trial, outcomes=None)) | {"outcomes": dict(trial.outcomes)}


def _spots(trials: list[Trial], highest: float) -> list[Spot]:
    return sorted(
        Spot(max(1, round(x.rate)), min(1000 * x.p99, highest), f"P99 of {1000 * x.p99:.0f} ms")
        for x in trials
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the figures and the plot")
    parser.add_argument("--events", type=int, default=1024)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each trial's length")
    only = partial(
        parser.add_mutually_exclusive_group().add_argument, action="store_const", dest="part"
    )
    only("--work", const=Benchmark.count_work, help="only measure CPU time for each visit")
    only("--overload", const=Benchmark.overload_alone, help="only send ten times the rate")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, {LOAD_CORE})
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), options.events, options.scale)
        asyncio.run((options.part or Benchmark.run)(benchmark))
    gc.unfreeze()
    if not options.part:
        benchmark.write(options.out)
    print(json.dumps(benchmark.figures, indent=1))


if __name__ == "__main__":
    main()
