"""Tests and times one accelerator: `python -m benchmarks.device`, from the root of a clone.

It checks training against a plain PyTorch loop while the device's streams are delayed at random,
times each table kernel beside the torch operations that it replaces, and times the nested step
against the unpipelined one. On `--device virtual` it runs at toy size, and its times mean nothing.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

# So that it runs where nestc is not installed.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("dsl", "codegen", "runtime")]

import torch
import torch.distributed as dist

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices import Accelerator, open_device
from nestc_runtime.errors import DeviceError, NestError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.probes import probes
from tests.support import reference
from tests.support.ranks import build, on_ranks

TOLERANCE = 1e-4
STEP_PROGRAM = """
pipeline step
input history : ids(max = {tokens})
input item    : id
input label   : float
table items (rows = {rows}, dim = {dim}, dtype = {dtype}, store = {store})
graph {{
  tokens = mlp(items[history] * items[item], [{hidden}, {hidden}, {dim}])
  logit  = linear(mean(tokens), 1)
}}
loss bce(logit, label)
train {{ batch = {batch}, sparse = rowwise_adagrad(lr = 0.05), dense = sgd(lr = 0.05) }}
"""
Finding = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    parity_runs: int
    parity_steps: int
    delay: int  # the side of the matrices whose products keep a stream busy
    shapes: tuple[tuple[int, str], ...]
    probe_bytes: int  # of the rows in one launch: several times any device's cache
    repeats: int
    steps: int
    program: dict[str, object]


FULL = Sizes(
    *(12, 12, 2048, ((32, "fp32"), (128, "fp32"), (128, "bf16")), 1 << 28, 20, 60),
    {"rows": 4_000_000, "dim": 128, "tokens": 100, "hidden": 2048, "batch": 4096, "dtype": "fp32"},
)
TOY = Sizes(
    *(2, 2, 2, ((4, "bf16"),), 1 << 8, 1, 3),
    {"rows": 20, "dim": 4, "tokens": 2, "hidden": 4, "batch": 4, "dtype": "fp32"},
)


class Delaying:
    """A driver whose streams are kept busy, now and then, just before an operation's work."""

    def __init__(self, device: Accelerator, side: int, seed: int) -> None:
        self._driver, self._random = device.driver, random.Random(seed)
        with device.blocking():
            self._matrix = torch.zeros(side, side, device=device.location)

    def __getattr__(self, name: str) -> object:
        return getattr(self._driver, name)

    @contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        with self._driver.stream(stream):
            for _ in range(self._random.choice([0, 0, 0, 0, 3, 30])):
                self._matrix @ self._matrix
            yield


def parity(name: str, sizes: Sizes) -> Iterator[Finding]:
    """One rank goes through the device's own library. Two share the device, over gloo."""
    for seed in range(sizes.parity_runs):
        sparse, ranks = [*reference.SPARSE][seed // 3 % 4], 1 + seed % 2
        schedule = {"lookahead": (seed + 1) % 3, "micro_batches": 1 + seed // 2 % 4}
        store = "device" if seed % 5 == 1 else "memory"
        text = reference.program(sparse, "adam", clip_norm=0.3)
        package = build(text.replace("dim = 6,", f"dim = 6, store = {store},"), **schedule)
        batches = reference.global_batches(sizes.parity_steps, seed=seed)
        train = partial(_train, shares=reference.shares(batches, ranks, seed))
        device = partial(_delayed, name, sizes.delay, seed)
        if ranks == 1:
            with package.Trainer(seed, device(), group=dist.group.WORLD) as trainer:
                first, last = train(trainer)
        else:
            first, last = on_ranks(package, ranks, train, seed, device)[0]
        plain = reference.Reference(first, sparse, "adam", clip_norm=0.3)
        plain.train(batches)
        gaps = [(last[key] - value).abs().max() for key, value in plain.state().items()]
        gap = float(torch.stack(gaps).max())
        case = {"ranks": ranks, "sparse": sparse, "store": store, **schedule}
        yield case | {"largest_error": gap, "ok": gap < TOLERANCE}


def kernels(name: str, sizes: Sizes) -> Iterator[Finding]:
    device = _open(name)
    with device.blocking():
        source, target = torch.zeros(2, sizes.probe_bytes // 4, device=device.location)
        copy_ms = _milliseconds(device, partial(target.copy_, source), sizes.repeats)
    bandwidth = 2 * sizes.probe_bytes / copy_ms
    yield {"kernel": "Tensor.copy_", "ms": copy_ms, "GB/s": bandwidth / 1e6}
    for dim, dtype in sizes.shapes:
        shape = sizes.program | {"dim": dim, "dtype": dtype, "store": "memory"}
        generated = build(STEP_PROGRAM.format(**shape))
        package = LoadedPackage.named(generated.Trainer.package, device.kernels)
        (group,), (ours,), count = (
            package.spec.groups,
            package.kernels,
            sizes.probe_bytes // 4 // dim,
        )
        with device.blocking():
            for probe in probes(group, 8 * count, count, device):
                is_right = probe.agrees(ours)
                ms, torch_ms = (
                    _milliseconds(device, partial(call, *probe.arguments), sizes.repeats)
                    for call in (getattr(ours, probe.kernel), probe.in_torch)
                )
                case = {"kernel": probe.kernel, "dim": dim, "dtype": dtype}
                share = probe.traffic / ms / bandwidth
                yield case | {"ms": ms, "torch_ms": torch_ms, "of_copy": share, "ok": is_right}


def steps(name: str, sizes: Sizes) -> Iterator[Finding]:
    """A table on the device needs no lookup on the host, so it shows what hiding it all gives."""
    times = []
    for store, lookahead in (("memory", 0), ("memory", 1), ("device", 1)):
        text = STEP_PROGRAM.format(**sizes.program, store=store)
        with build(text, lookahead=lookahead, micro_batches=1).Trainer(0, name) as trainer:
            data = GeneratedData(trainer.spec, Share(trainer.spec.batch, 0, 1, 1), seed=0)
            batches = cycle(list(islice(data.batches(), sizes.steps)))
            ends = [time.perf_counter() for _ in islice(trainer.train(batches), sizes.steps)]
        settled = ends[len(ends) // 4 :]
        times.append(1000 * (settled[-1] - settled[0]) / (len(settled) - 1))
        yield {"store": store, "lookahead": lookahead, "step_ms": times[-1]}
    unpipelined, nested, resident = times
    yield {
        "speed_up": unpipelined / nested,
        "hidden": (unpipelined - nested) / (unpipelined - resident),
    }


def _open(name: str, seed: int = 0) -> Accelerator:
    if not isinstance(device := open_device(name, seed), Accelerator):
        raise DeviceError("this needs an accelerator; `--device virtual` tries it at toy size")
    return device


def _delayed(name: str, side: int, seed: int) -> Accelerator:
    device: Any = _open(name, seed)
    device.driver = Delaying(device, side, seed)
    return device


def _train(trainer: Any, shares: list[Any]) -> tuple[Finding, Finding]:
    first = trainer.state_dict()
    for _ in trainer.train(shares[trainer.rank]):
        pass
    return first, reference.state_of(trainer)


def _milliseconds(device: Accelerator, launch: Callable[[], object], repeats: int) -> float:
    """The median, by the device's own clock. Launches are queued back to back."""
    launch()
    marks = [device.mark()]
    for _ in range(repeats):
        launch()
        marks.append(device.mark())
    seconds = [mark() for mark in marks]
    return 1000 * statistics.median(b - a for a, b in pairwise(seconds))


def run(name: str) -> dict[str, list[Finding]]:
    """Prints each finding as it comes, so that a run which is cut short still tells something."""
    sizes, device, findings = TOY if name == "virtual" else FULL, _open(name), {}
    if name != "virtual":
        card = getattr(torch, device.location.type).get_device_name(device.location)
        print(f"{card}, torch {torch.__version__}", file=sys.stderr)
    dist.init_process_group(device.backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for part in (parity, kernels, steps):
            for finding in part(name, sizes):
                findings.setdefault(part.__name__, []).append(finding)
                shown = (
                    f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in finding.items()
                )
                print(f"{part.__name__}: {', '.join(shown)}", file=sys.stderr, flush=True)
    finally:
        dist.destroy_process_group()
    return findings


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda, npu or virtual")
    try:
        findings = run(parser.parse_args(arguments).device)
    except NestError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(json.dumps(findings))
    return int(not all(each.get("ok", True) for part in findings.values() for each in part))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
