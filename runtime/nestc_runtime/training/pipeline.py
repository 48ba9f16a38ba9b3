"""Runs a model's plan over an iterable of batches."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial

from nestc_runtime.batches.snapshots import Snapshot, snapshot
from nestc_runtime.distributed.groups import is_unwinding
from nestc_runtime.errors import StepError
from nestc_runtime.model.dense import SumsShape
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.plan import Buffer, Operation
from nestc_runtime.training.engine.buffers import Buffers
from nestc_runtime.training.engine.executor import Executor
from nestc_runtime.training.feed import Feed, Feeds
from nestc_runtime.training.stages import STAGES
from nestc_runtime.training.stages.cache import Resident
from nestc_runtime.training.stages.faults import FailedStep
from nestc_runtime.training.stages.values import Setup, Task, Totals
from nestc_runtime.training.tracing import Recorder


class Pipeline:
    """At most one run is in flight. Whatever else needs the model calls `drain` first."""

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.recorder: Recorder | None = None
        self._buffers = Buffers(model.package.plan, model.device)
        self._feeds = Feeds(partial(_snapshot, model))
        with model.device.blocking():
            model.device.indexing.warm_up()
        self._run: Generator[Totals, None, None] | None = None
        self._may_be_stuck = False

    def results(self, pass_name: str, batches: Iterable[object]) -> Iterator[Totals]:
        """One for each global batch. If the run is drained at a yield, a new one takes over."""
        self.drain()
        feed = self._feeds.of(batches)
        while (yield from self._until_drained(pass_name, feed)):
            self.drain()

    def drain(self) -> ShardedModel:
        """Finishes the steps yielded so far, and drops the rows in flight but no batch."""
        self.model.require_usable()
        run, self._run = self._run, None
        if run is not None:
            try:
                run.close()
            except BaseException as error:
                self._break(error)
                raise
        return self.model

    def close(self) -> None:
        """After an exception nothing is finished, since the other ranks may know nothing of it."""
        try:
            if is_unwinding() or self.model.is_inherited:
                self._abandon()
            elif self.model.unusable is None:
                self.drain()
        finally:
            if is_unwinding() or not self._may_be_stuck:
                self.model.close()

    def _abandon(self) -> None:
        """Ends the run in flight, without the collectives and the waits that `drain` would add."""
        run, self._run = self._run, None
        if run is not None:
            with suppress(Exception):
                run.throw(StepError("the run is abandoned"))

    def _until_drained(self, pass_name: str, feed: Feed) -> Generator[Totals, None, bool]:
        """Returns whether the run was cut short with batches still to come."""
        executor = self._executor(pass_name, feed)
        run = self._run = executor.run()
        while self._run is run:
            try:
                totals = next(run, None)
            except BaseException as error:
                self._break(error)
                raise
            if totals is None:
                self._run = None
                if executor.error is not None:
                    feed.take()
                if error_or_interrupt := self._explained(executor.error) or executor.interrupt:
                    raise error_or_interrupt
                return False
            feed.take()
            self.model.shard.steps += pass_name == "train"
            yield totals
            if self.model.is_inherited:
                self.model.require_usable()
            if executor.interrupt is not None:
                raise executor.interrupt
        return True

    def _executor(self, pass_name: str, feed: Feed) -> Executor[Totals]:
        model, buffers, training = self.model, self._buffers, pass_name == "train"
        package, location = model.package, model.device.location
        attention = package.training_attention(location) if training else package.attention
        setup = Setup(
            model.spec,
            package.plan,
            model.device,
            model.shard.placement,
            model.kernels,
            model.dense.sums_shape if training else SumsShape(),
            pass_name,
            first_step=model.steps,
            seed=model.seed,
            fused=package.fused,
            attention=attention,
            masks=model.dense.graph.masks,
        )
        resident = {group: model.shard.rows[group] for group in setup.resident}
        lasting = {
            Buffer.SOURCE: feed,
            Buffer.TABLE: model.shard,
            Buffer.RESIDENT: Resident(resident, model.shard.changes),
            Buffer.WEIGHTS: model.dense,
            Buffer.NETWORK: model.network,
        }

        def perform(operation: Operation, batch: int) -> Totals | None:
            if operation.kind.record.training_only and not training:
                return None
            declared = buffers.lend(operation, batch, lasting)
            task = Task(setup, operation, batch)
            recorder = training and self.recorder
            span = recorder.span(operation, task.step) if recorder else nullcontext()
            with model.network.intact(), span:
                return STAGES[operation.kind](task, **declared)

        model.dense.graph.train(training)
        buffers.vacate()
        feed.taken = 0
        return Executor(package.plan, model.device, perform, alone=model.network.size == 1)

    def _explained(self, error: BaseException | None) -> BaseException | None:
        if not isinstance(error, FailedStep):
            return error
        with self.model.changing("a failed step was half undone"):
            self.model.dense.undo(error.step)
            return error.explained(self.model.network)

    def _break(self, error: BaseException) -> None:
        self.model.unusable = f"a step was left half done by {type(error).__name__}: {error}"
        self._may_be_stuck = not isinstance(error, Exception)


def _snapshot(model: ShardedModel, batch: object) -> Snapshot:
    inputs = model.spec.inputs
    names = {each.name for each in inputs}
    if model.package.plan.reorders_samples:
        return snapshot(batch, names)
    with model.device.receiving() as receive:
        return snapshot(batch, names, {x.name for x in inputs if "id" in x.kind}, receive)
