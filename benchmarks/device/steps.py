"""A training step at production size: in plain PyTorch, in nestc, and in TorchRec if it is there.

Every system reads the same pinned batches from the host, and has the same optimizers.
"""

import gc
import json
import math
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.device import plain
from benchmarks.device.findings import Finding, attempt
from benchmarks.device.machine import matmul_flops, open_accelerator, peak_flops
from benchmarks.device.models import DISTINCT_BATCHES, model_named
from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.dense.precision import allowing_tf32
from tests.support.ranks import build

TIMED_SECONDS, PROFILED_SECONDS = 3.0, 0.3
BUSIEST = 6  # kernels that are named
Train = Callable[[int], Iterator[Tensor]]
"""Trains for that many steps, and gives their losses."""


def steps(name: str, device_name: str) -> Iterator[Finding]:
    """The baseline goes first: a fault of the device would fail all that come after it."""
    bench = Bench(name, device_name)
    yield {"precision": bench.model.precision, "matmul_tflops": bench.matmul_flops / 1e12}
    systems = {"plain": bench.plain(), "nestc": bench.nestc("device")}
    if name != "hstu" and find_spec("torchrec"):  # which has no HSTU
        systems["torchrec"] = bench.torchrec()
    if name == "multihot":
        systems["nestc, tables in host memory"] = bench.nestc("memory")
    for system, made in systems.items():
        yield from attempt({"system": system}, bench.measure(system, made))
        gc.collect()


class Bench:
    def __init__(self, name: str, device_name: str) -> None:
        self._toy, self._device_name = device_name == "virtual", device_name
        self._device, self._step_ms = open_accelerator(device_name), {}
        self._location = torch.device("cpu") if self._toy else self._device.location
        self.model = model_named(name, self._toy)
        self._batches = self._pinned(self.model.batches)
        with self._precision():
            side = 4 if self._toy else 8192
            self.matmul_flops = matmul_flops(self._device, self.model.precision, side)

    @contextmanager
    def plain(self) -> Iterator[Train]:
        with self._location:
            model = self.model.plain()
        batches = self._pinned([model.prepared(batch) for batch in self.model.batches])
        loop = plain.Loop(model, autocast=self.model.precision == "bf16")
        with self._precision():
            yield lambda count: loop.train(islice(cycle(batches), count))

    @contextmanager
    def nestc(self, store: str) -> Iterator[Train]:
        package = build(self.model.stored_in(store), **self.model.settings)
        with package.Trainer(0, self._device_name) as trainer:
            yield lambda count: (step.loss for step in trainer.train(self._some_batches(count)))

    @contextmanager
    def torchrec(self) -> Iterator[Train]:
        from benchmarks.device.with_torchrec import Loop

        loop = Loop(self.model.rows, self._location, self._device.backend)
        with self._precision():
            yield lambda count: loop.train(self._some_batches(count))

    def measure(self, system: str, made: AbstractContextManager[Train]) -> Iterator[Finding]:
        """A run is timed whole, with the filling and draining of its pipeline."""
        with made as train:
            self._timed(train, 1 if self._toy else 2 * DISTINCT_BATCHES)  # compiles, and allocates
            estimate = math.inf if self._toy else self._timed(train, DISTINCT_BATCHES)[0]
            seconds, loss = self._timed(train, self._steps_in(TIMED_SECONDS, estimate))
            ms = self._step_ms[system] = 1000 * seconds
            flops, peak = self.model.flops / seconds, peak_flops(self._device, self.model.precision)
            yield {
                "step_ms": ms,
                "times_plain": self._step_ms.get("plain", math.nan) / ms,
                "mfu": peak and flops / peak,
                "of_matmul": flops / self.matmul_flops,
                "loss": loss,
                "ok": math.isfinite(loss),
            }
            if self._location.type != "npu":  # whose profiler is not torch's
                yield self._activity(train, self._steps_in(PROFILED_SECONDS, seconds), ms)

    def _activity(self, train: Train, count: int, step_ms: float) -> Finding:
        """The profiler slows the host, so the device's busy time is set against the timed step."""
        activity = ProfilerActivity.CPU if self._toy else ProfilerActivity.CUDA
        with profile(activities=[activity]) as profiler:
            self._timed(train, count)
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
        kinds = ("cpu_op",) if self._toy else ("kernel", "gpu_memset", "gpu_memcpy")
        return activity_of([event for event in events if event.get("cat") in kinds], count, step_ms)

    def _timed(self, train: Train, count: int) -> tuple[float, float]:
        """The seconds that a step takes, and the last one's loss."""
        module = torch.get_device_module(self._location)
        module.synchronize()
        started = time.perf_counter()
        (loss,) = deque(train(count), maxlen=1)
        module.synchronize()
        return (time.perf_counter() - started) / count, float(loss)

    def _steps_in(self, seconds: float, step_seconds: float) -> int:
        """Whole rounds of the batches, which differ in size."""
        if self._toy:
            return 1
        return DISTINCT_BATCHES * math.ceil(seconds / step_seconds / DISTINCT_BATCHES)

    def _some_batches(self, count: int) -> Iterator[dict[str, object]]:
        return islice(cycle(self._batches), count)

    def _pinned(self, batches: list) -> list:
        return batches if self._toy else map_tensors(Tensor.pin_memory, batches)

    def _precision(self) -> AbstractContextManager[None]:
        """For the other systems. nestc has its own setting."""
        return allowing_tf32(self.model.precision == "tf32")


def activity_of(events: list[Finding], steps: int, step_ms: float) -> Finding:
    """From a trace's launches. While it only copies to or from the host, the device is idle."""
    if not events:
        return {"ok": False, "error": "the profiler saw no work on the device"}
    working = [x for x in events if "HtoD" not in x["name"] and "DtoH" not in x["name"]]
    busy, reached, by_name = 0.0, -math.inf, Counter()
    for event in sorted(working, key=lambda event: event["ts"]):
        end = event["ts"] + event["dur"]
        busy, reached = busy + max(end - max(event["ts"], reached), 0), max(reached, end)
        by_name[event["name"][:60]] += event["dur"]
    return {
        "idle": max(1 - busy / 1000 / steps / step_ms, 0.0),
        "launches": len(events) / steps,
        "busiest_ms": {k: round(v / 1000 / steps, 3) for k, v in by_name.most_common(BUSIEST)},
    }
