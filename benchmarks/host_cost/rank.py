"""What both runs share: the package, its batches, its peers, and each thread's current stage."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from triton.runtime.jit import KernelInterface

from benchmarks.workloads import zipf
from nestc.cluster import read_cluster
from nestc.compiler import compile_program
from nestc_dsl import load
from nestc_runtime.core.importing import import_package
from nestc_runtime.devices import Accelerator
from nestc_runtime.distributed.network import Network
from nestc_runtime.plan import Kind
from nestc_runtime.training.stages import STAGES

ROOT = Path(__file__).parents[2]
CLUSTER = read_cluster(ROOT / "examples" / "clusters" / "one-host.toml")
FIELDS, BAG, ROWS = 26, 20, 100_000
BATCHES = 2  # they alternate
FILLING_STEPS = 4  # after these, a step is like the one `BATCHES` before it


class _Place(threading.local):
    stage = "other"
    batch = 0
    answers = 0  # that the device has given this stage so far


PLACE = _Place()


def next_answer() -> tuple[str, int, int]:
    """Names the next value that this thread learns from the device, alike in both runs."""
    PLACE.answers += 1
    steady = FILLING_STEPS + (PLACE.batch - FILLING_STEPS) % BATCHES
    return PLACE.stage, min(PLACE.batch, steady), PLACE.answers


def multihot(samples: int, store: str, folder: Path) -> ModuleType:
    """The schedule is the compiler's own choice."""
    settings = {"batch": str(samples * CLUSTER.workers), "store": store}
    program = load(ROOT / "benchmarks" / "programs" / "multihot.nest", settings)
    return import_package(compile_program(program, None, CLUSTER).write(folder))


@dataclass(frozen=True)
class KeyedJaggedTensor:
    """As much of TorchRec's as a trainer reads."""

    ids: Tensor
    sizes: Tensor

    def keys(self) -> list[str]:
        return [f"c{field}" for field in range(1, FIELDS + 1)]

    def values(self) -> Tensor:
        return self.ids

    def lengths(self) -> Tensor:
        return self.sizes


def pinned_batch(samples: int, rows: int, seed: int) -> dict[str, object]:
    """Ids are drawn from the first `rows` of each table."""

    def pinned(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)

    ids = zipf(np.random.default_rng(seed), rows, FIELDS * samples * BAG)
    lengths = torch.full((FIELDS * samples,), BAG, dtype=torch.int32)
    return {
        "sparse": KeyedJaggedTensor(pinned(ids), pinned(lengths)),
        "counts": pinned(torch.rand(samples, 13)),
        "label": pinned(torch.rand(samples).round()),
    }


class EchoGroup:
    """Rank 0 of a cluster in which every peer sends it what it sends that peer."""

    def __init__(self, launch: Callable[[], None]) -> None:
        self._launch = launch

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return CLUSTER.workers

    def alltoall_base(self, receive: Tensor, send: Tensor, *_: object) -> "EchoGroup":
        receive.copy_(send)
        return self

    def _allgather_base(self, whole: Tensor, own: Tensor, *_: object) -> "EchoGroup":
        whole.view(self.size(), len(own)).copy_(own)
        return self

    def allreduce(self, *_: object) -> "EchoGroup":
        self._launch()
        return self

    def wait(self) -> None:
        """Its work is done."""


@contextmanager
def stepping(
    package: ModuleType, device: Accelerator, samples: int, rows: int, launch: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Gives a function that takes one step. `launch` replaces each launch of a Triton kernel."""

    def placed(stage: Any) -> Callable[..., object]:
        def run(task: Any, **buffers: Any) -> object:
            PLACE.stage, PLACE.batch, PLACE.answers = task.operation.name, task.batch, 0
            try:
                if task.operation.kind is Kind.ALLREDUCE:  # a replayed verdict would hide this
                    assert not (failure := buffers["partials"].get().failure), repr(failure)
                return stage(task, **buffers)
            finally:
                PLACE.stage = "other"

        return run

    def step() -> None:
        next(steps)
        for event in [stream.record() for stream in threads._streams.values()]:
            event.synchronize()

    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: launch()),
        mock.patch.object(Network, "test", lambda *_: None),  # an echo rightly fails it
        mock.patch.object(Network, "all_gather_text", lambda network, text: [text]),
        mock.patch.dict(STAGES, {kind: placed(stage) for kind, stage in STAGES.items()}),
        package.Trainer(0, device, group=EchoGroup(launch)) as trainer,
    ):
        with device.blocking():
            batches = [pinned_batch(samples, rows, seed) for seed in range(BATCHES)]
        steps = trainer.train(cycle(batches))
        threads = device._threads  # a step is over once each has launched all that it was given
        for _ in range(FILLING_STEPS):
            step()
        yield step
