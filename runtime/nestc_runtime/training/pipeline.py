"""Runs a model's plan over an iterable of batches."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

from nestc_runtime.batches.snapshots import Snapshot, snapshot
from nestc_runtime.distributed.groups import is_unwinding
from nestc_runtime.errors import NestWarning, StepError
from nestc_runtime.model.dense import SumsShape
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.plan import Buffer, Kind, Operation, Plan
from nestc_runtime.training.engine.buffers import Buffers
from nestc_runtime.training.engine.executor import Executor
from nestc_runtime.training.feed import Feed, Feeds
from nestc_runtime.training.overflow import Limits, safe_dense_gradient, safe_row_gradient
from nestc_runtime.training.stages import STAGES
from nestc_runtime.training.stages.buckets import Buckets
from nestc_runtime.training.stages.cache import Resident
from nestc_runtime.training.stages.faults import FailedStep
from nestc_runtime.training.stages.values import Culprits, Setup, Task, Totals
from nestc_runtime.training.tracing import Recorder


@dataclass(frozen=True)
class _Run:
    executor: Executor[Totals]
    results: Generator[Totals, None, None]
    feed: Feed
    is_training: bool


class Pipeline:
    """At most one run is in flight. Whatever else needs the model calls `look` or `drain` first.

    Draining drops the rows in flight. With `staleness` that would change what later steps read, so
    a look only pauses training, and an evaluation then runs in buffers of its own.
    """

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.recorder: Recorder | None = None
        plan = model.package.plan
        self._buffers, self._spare_buffers = (Buffers(plan, model.device) for _ in range(2))
        self._feeds = Feeds(partial(_snapshot, model))
        with model.device.blocking():
            model.device.indexing.warm_up()
        self._can_pause = bool(plan.staleness) and plan.is_whole_at_yield
        self._run: _Run | None = None
        self._paused: _Run | None = None
        self._may_be_stuck = False

    def results(
        self, pass_name: str, batches: Iterable[object], restart: bool | None = None
    ) -> Iterator[Totals]:
        """One for each global batch. If the run is drained at a yield, a new one takes over.

        So it does after a step that exceeds its limits but passes its rehearsal, once that step
        has had a run of its own.
        """
        make_way = self.drain if pass_name == "train" else self.look
        make_way()
        feed, is_cleared = self._feeds.of(batches, restart), False
        if pass_name == "train":
            self._warn_if_resumed()
        while True:
            run = self._start(pass_name, feed, is_cleared)
            has_ended = yield from self._until_drained(run)
            is_last = has_ended and not is_cleared
            is_cleared = has_ended and self._clears_a_step(run)
            if is_last and not is_cleared:
                return
            make_way()

    def look(self) -> ShardedModel:
        """Finishes the steps yielded so far, in a way that no later step can tell."""
        self.model.require_usable()
        run, self._run = self._run, None
        if run is not None:
            with self._breaking():
                if run.is_training and self._can_pause:
                    self._paused = run
                    run.executor.settle()
                else:
                    run.results.close()
        return self.model

    def drain(self) -> ShardedModel:
        """Finishes the steps yielded so far, and drops the rows in flight but no batch."""
        self.look()
        paused, self._paused = self._paused, None
        if paused is not None:
            with self._breaking():
                paused.results.close()
        return self.model

    def follow(self, plan: Plan) -> None:
        """Runs later steps by another proved plan, for the same tables and with no staleness."""
        model = self.drain()
        model.package = replace(model.package, plan=plan)
        self._buffers, self._spare_buffers = (Buffers(plan, model.device) for _ in range(2))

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
        """Ends the runs, without the collectives and the waits that `drain` would add."""
        runs, self._run, self._paused = (self._run, self._paused), None, None
        for run in filter(None, runs):
            with suppress(Exception):
                run.results.throw(StepError("the run is abandoned"))

    def _until_drained(self, run: _Run) -> Generator[Totals, None, bool]:
        """Returns whether the run has come to its own end."""
        model, edits = self.model, self.model.edits
        while self._run is run:
            with self._breaking(), run.executor.holding_interrupts():
                totals = next(run.results, None)
            if totals is None:
                self._run = None
                return True
            run.feed.take()
            model.shard.steps += run.is_training
            yield totals
            if model.is_inherited:
                model.require_usable()
            if run.executor.interrupt is not None:
                raise run.executor.interrupt
            if self._paused is run and model.edits == edits:
                self.look()  # a prediction may be in flight
                self._run, self._paused = run, None
                model.dense.graph.train()
        return False

    def _clears_a_step(self, run: _Run) -> bool:
        """Whether the run has ended at a step that proves sound. Raises any other cause."""
        error = ended_by = run.executor.error
        if isinstance(error, FailedStep):
            with self.model.changing("a failed step was half undone"):
                self.model.dense.undo(error.step)
            error = self._explained(error, run.feed)
        if error is not None:
            run.feed.take()
        if error_or_interrupt := error or run.executor.interrupt:
            raise error_or_interrupt
        return ended_by is not None

    def _explained(self, failed: FailedStep, feed: Feed) -> BaseException | None:
        """A collective. With a finite loss, the step is rehearsed to find what it would harm."""
        model, found = self.model, Culprits()
        with self._breaking():
            if not failed.has_finite_loss:
                with model.device.blocking():
                    return failed.of_the_loss(model.network)
            with model.device.blocking():
                suspects = [f"`{x}`" for x in model.dense.with_bad_gradients(failed.totals.sums)]
            trained = (x for group in model.spec.groups if not group.frozen for x in group.tables)
            suspects = suspects or [f"table `{table.name}`" for table in trained]
            rehearsal = self._start("train", feed, rehearsal=found)
            list(rehearsal.results)
            self._run = None
            with model.device.blocking():
                error = failed.of_the_weights(found, suspects, model.network)
        return error or rehearsal.executor.interrupt

    def _limits(self, training: bool, is_cleared: bool, is_rehearsal: bool) -> Limits:
        model = self.model
        if is_rehearsal:
            return Limits.of(model.device, rows=0, dense=0)
        if is_cleared or not training:
            return Limits.of(model.device)
        with model.device.blocking():
            dense = safe_dense_gradient(model.spec, model.dense)
        return Limits.of(model.device, safe_row_gradient(model.spec), dense)

    def _start(
        self,
        pass_name: str,
        feed: Feed,
        is_cleared: bool = False,
        rehearsal: Culprits | None = None,
    ) -> _Run:
        """A rehearsal, or the run of a step that one has cleared, takes a single batch."""
        model, training = self.model, pass_name == "train"
        buffers = self._spare_buffers if self._paused else self._buffers
        package, location = model.package, model.device.location
        attention = package.training_attention(location) if training else package.attention
        buckets = Buckets()
        if training and model.device.shares_host_memory:
            buckets = Buckets.of(model.dense, package.plan, model.network.size)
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
            limits=self._limits(training, is_cleared, rehearsal is not None),
            fused=package.fused,
            attention=attention,
            masks=model.dense.graph.masks,
            admissions=model.shard.admissions,
            rehearsal=rehearsal,
            picks=package.picks,
            buckets=buckets,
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
            recorder = training and not rehearsal and self.recorder
            span = recorder.span(operation, task.step) if recorder else nullcontext()
            with model.network.intact(), span:
                return STAGES[operation.kind](task, **declared)

        model.dense.graph.train(training)
        buffers.vacate()
        feed.taken, feed.is_single = 0, is_cleared or rehearsal is not None
        alone = model.network.size == 1
        # The user's optimizer waits for each verdict, and the loop's body may look at it.
        own_step = Kind.STEP if training and model.dense.has_own_optimizer else None
        only_launches = setup.only_launches and not own_step
        executor = Executor(
            package.plan, model.device, perform, alone, only_launches, own_step, buckets.progress
        )
        self._run = _Run(executor, executor.run(), feed, training)
        return self._run

    def _warn_if_resumed(self) -> None:
        was_resumed, self.model.is_resumed = self.model.is_resumed, False
        if was_resumed and (staleness := self.model.package.plan.staleness):
            warnings.warn(
                f"the run restarts with fresh rows at step {self.model.steps:,}: with `staleness = "
                f"{staleness}`, it will differ a little from a run that was never stopped",
                NestWarning,
                stacklevel=4,
            )

    @contextmanager
    def _breaking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.model.unusable = f"a step was left half done by {type(error).__name__}: {error}"
            self._may_be_stuck = not isinstance(error, Exception)
            raise


def _snapshot(model: ShardedModel, batch: object) -> Snapshot:
    if model.package.read:
        return model.package.read(batch)
    inputs = model.spec.inputs
    names = {each.name for each in inputs}
    if model.package.plan.reorders_samples:
        return snapshot(batch, names)
    with model.device.receiving() as receive:
        return snapshot(batch, names, {x.name for x in inputs if "id" in x.kind}, receive)
