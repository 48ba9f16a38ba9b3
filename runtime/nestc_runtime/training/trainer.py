"""The class that every generated package's `Trainer` extends."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.distributed import ProcessGroup

from nestc_runtime.batches.collate import Collate
from nestc_runtime.checkpoints import loading, saving
from nestc_runtime.checkpoints.lineage import Lineage
from nestc_runtime.checkpoints.warm_start import load_what_fits
from nestc_runtime.core.whole_files import write_text
from nestc_runtime.dense.graph import Output
from nestc_runtime.dense.module_options import with_module_groups
from nestc_runtime.devices import Device, open_device
from nestc_runtime.devices.base import KernelSet
from nestc_runtime.distributed.agreement import require_same
from nestc_runtime.distributed.network import Network
from nestc_runtime.model import state_dict
from nestc_runtime.model.metrics.evaluation import Evaluator
from nestc_runtime.model.optimizer import MakeOptimizer
from nestc_runtime.model.package import LoadedPackage, forget_if_recompiled
from nestc_runtime.model.ranking import with_top_k
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.plan.timeline.chrome import trace_text
from nestc_runtime.plan.timeline.model import Timeline
from nestc_runtime.training.learning_rate import lr_factor, warn_if_rate_is_zero
from nestc_runtime.training.pipeline import Pipeline
from nestc_runtime.training.stages.predictions import in_order
from nestc_runtime.training.tracing import Recorder, Trace

Batch = Mapping[str, Tensor | tuple[Tensor, Tensor]]
"""By input: a tensor `[B]`, or `[B, n]` for `floats`; for `ids`, `(values, lengths)`."""


@dataclass(frozen=True)
class Step:
    index: int  # from 0, over the trainer's whole life
    loss: Tensor  # a scalar: the global batch's, before this step's update
    samples: int  # in the global batch
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # the named terms of `loss`
    grad_norm: Tensor | None = None  # of all gradients before clipping, if there is a `clip_norm`
    lr_factor: float = 1.0  # what the program's `lr_schedule` multiplied every rate by


class Trainer:
    """Trains exactly as a plain loop over the global batches would.

    All ranks must call the same methods at the same steps. Any of them may be called inside the
    `train` loop, and sees the steps yielded so far.
    """

    package: ClassVar[str]
    _home: ClassVar[ModuleType | None] = None  # what had that name when the class was made

    def __init_subclass__(cls) -> None:
        if home := sys.modules.get(vars(cls).get("package", "")):
            cls._home = home
            forget_if_recompiled(cls.package)

    def __init__(
        self,
        seed: int = 0,
        device: str | Device = "auto",
        *,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
        dense_optimizer: MakeOptimizer | None = None,
    ) -> None:
        """Trains on all of torchrun's ranks, or alone, or on a `group` that nothing else uses.

        A rank that keeps the others waiting for `timeout` seconds is taken to be lost.
        `dense_optimizer(named_parameters)` gives an optimizer, or that and a scheduler, to use in
        place of the program's `dense`.
        """
        opened = device if isinstance(device, Device) else open_device(str(device), seed)
        package = self._load_package(opened.kernels)
        network = Network.join(opened, timeout, group)
        program = f"`{package.spec.name}` ({package.digest})"
        require_same(network, {"program and settings": program, "seed": str(seed)})
        self._model = ShardedModel(package, opened, network, seed, dense_optimizer)
        self._pipeline = Pipeline(self._model)
        self._close = weakref.finalize(self, self._pipeline.close)
        self.spec = with_module_groups(package.spec, self._model.dense.graph)
        self.collate = Collate(package.spec.inputs)
        """The `collate_fn` for a DataLoader whose samples are dicts by input name."""
        self.rank, self.world_size = network.rank, network.size
        self.lineage = Lineage()
        """The files that `nestc train` has trained these weights on. It goes into each save."""

    def _load_package(self, kernels: KernelSet) -> LoadedPackage:
        return LoadedPackage.of(self._home or import_module(self.package), kernels)

    @property
    def model(self) -> ShardedModel:
        """The model with the steps yielded so far. Like `state_dict`, this waits for them."""
        return self._pipeline.look()

    @property
    def steps(self) -> int:
        """How many steps the weights hold."""
        return self._model.steps

    def train(self, batches: Iterable[Batch], *, restart: bool | None = None) -> Iterator[Step]:
        """Takes this rank's share of each global batch, and runs until every rank's have ended.

        After a `break`, the batches read ahead come first if the same iterator is given again.
        `restart=True` drops them, for a loader whose `__iter__` rewinds it and returns itself.
        """
        first, names = self.steps + 1, [term.name for term in self.spec.losses if term.name]
        for totals in self._pipeline.results("train", batches, restart):
            warn_if_rate_is_zero(self.spec.lr_schedule, self.steps, first)
            verdict = totals.verdict()
            yield Step(
                self.steps - 1,
                verdict.loss,
                totals.routed.samples,
                {name: verdict.named_losses[place] for place, name in enumerate(names)},
                None if self.spec.clip_norm is None else verdict.grad_norm[0],
                lr_factor(self.spec.lr_schedule, self.steps),
            )

    def evaluate(
        self, batches: Iterable[Batch], *, restart: bool | None = None
    ) -> dict[str, float]:
        """The program's metrics over all ranks' samples."""
        evaluator = Evaluator(self._model, self._pipeline.look)
        for totals in self._pipeline.results("evaluate", batches, restart):
            evaluator.add([part.values for part in totals.results], totals.routed.samples)
        return evaluator.results()

    def predict(
        self, batches: Iterable[Batch], *, restart: bool | None = None
    ) -> Iterator[dict[str, Output]]:
        """The program's outputs for each of this rank's batches. Every rank must finish it."""
        declared, rows = self.spec.outputs, 0
        for totals in self._pipeline.results("predict", batches, restart):
            outputs = {output.name: in_order(totals.results, output) for output in declared}
            if any(output.top_k for output in declared):
                model = self._pipeline.look()  # whose collectives must not mix with the ranking's
                outputs = with_top_k(outputs, declared, model.shard, model.network, rows)
            rows += totals.routed.samples
            if totals.routed.prefetched.local.has_batch:
                yield outputs

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all the weights, whole on every rank: for models that fit."""
        return state_dict.gather_weights(self._pipeline.look())

    def optimizer_state(self) -> dict[str, Tensor]:
        """The same for the optimizers' state, named like `users.weight.sum`."""
        return state_dict.gather_optimizer_state(self._pipeline.look())

    def load_state_dict(self, weights: Mapping[str, Tensor], strict: bool = True) -> None:
        """Replaces the weights, or without `strict` those given. Optimizer state is kept."""
        state_dict.load_weights(self._pipeline.drain(), weights, strict)

    def save(
        self,
        folder: str | os.PathLike[str],
        position: object = None,
        *,
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        """Writes a sharded checkpoint. One that is there stays whole until this one is.

        `position` says where you are in your data: anything that fits in JSON. Rank 0's is kept.
        With `base`, a checkpoint that this trainer saved or loaded, it writes only what has changed
        since. That one must then be kept.
        """
        earlier = None if base is None else Path(base).expanduser()
        saving.save(self.model, Path(folder).expanduser(), position, self.lineage, earlier)

    def load(
        self, folder: str | os.PathLike[str], *, weights_only: bool = False, partial: bool = False
    ) -> Any:
        """Takes a checkpoint's weights, optimizer state, step count and seed; gives its `position`.

        It may come from any number of ranks and any schedule. If it is refused, nothing changes.
        With `partial` it may be another program's: the trainer takes what fits, keeps its own step
        count and seed, and gives a `WarmStart` that lists the weights kept, grown, new and left.
        """
        path = Path(folder).expanduser()
        if partial:
            checkpoint, taken = load_what_fits(self._pipeline.drain(), path, weights_only)
            self.lineage = Lineage(warm_start=str(checkpoint.folder.resolve()))
            return taken
        manifest = loading.load(self._pipeline.drain(), path, weights_only).manifest
        self.lineage = manifest.lineage
        return manifest.position

    @contextmanager
    def trace(self, path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
        """Times the steps trained inside the block. Rank 0 writes all ranks' as a Chrome trace."""
        pipeline, model = self._pipeline, self._pipeline.drain()
        plan = model.package.plan
        trace = Trace(Timeline(plan, (), measured=True))
        pipeline.recorder = recorder = Recorder(plan, model.device, self.steps)
        try:
            yield trace
            pipeline.look()
        finally:
            pipeline.recorder = None
        trace.timeline = recorder.gather(model.network, self.steps)
        if path is not None and self.rank == 0:
            write_text(trace_text(trace.timeline), Path(path).expanduser())

    def close(self) -> None:
        """Finishes the steps yielded, and releases the threads and the process group.

        While an exception is being raised or handled, it does not wait for the other ranks.
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
