"""One rank's model and buffers, and the run of the plan that is in flight on them."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from nestc_runtime.batches.feed import Feed, Feeds
from nestc_runtime.dense.model import DenseModel, SumsShape
from nestc_runtime.devices import Device
from nestc_runtime.devices.warm_up import warm_up, warm_up_attention, warm_up_fused
from nestc_runtime.engine.buffers import Buffers
from nestc_runtime.engine.executor import Executor
from nestc_runtime.errors import StepError
from nestc_runtime.network import Network
from nestc_runtime.package import LoadedPackage
from nestc_runtime.plan import Buffer, Operation
from nestc_runtime.stages import STAGES, TRAINING_ONLY
from nestc_runtime.stages.values import Purpose, Setup, Task, Totals
from nestc_runtime.tables.memory import refuse_too_large
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.shard import Shard
from nestc_runtime.tracing import Recorder


class Pipeline:
    """At most one run is in flight. Whatever else needs the model calls `settle` first."""

    def __init__(self, package: LoadedPackage, device: Device, network: Network, seed: int) -> None:
        spec = package.spec
        self.package, self.device, self.network = package, device, network
        self.seed = seed
        self.model = self._dense_model()
        placement = Placement(spec, network.size, network.rank)
        refuse_too_large(spec.groups, placement.group_rows, network, device.location)
        with device.blocking():
            self.shard = Shard(
                spec.groups, package.host_kernels, placement, network.rank, seed, device.location
            )
            self._kernels = device.bind(package.kernels)
            if device.kernels == "triton":
                warm_up(spec.groups, self._kernels, device.location)
                warm_up_fused(package.fused, device.location)
                warm_up_attention(package.attention, device.location)
        self.steps = 0
        self.recorder: Recorder | None = None
        self._buffers = Buffers(package.plan, device)
        self._feeds = Feeds({declared.name for declared in spec.inputs})
        self._run: Generator[Totals, None, None] | None = None
        self._unusable: str | None = None
        self._may_be_stuck = False

    def results(self, purpose: Purpose, batches: Iterable[object]) -> Iterator[Totals]:
        """One for each global batch. If the run is settled at a yield, a new one takes over."""
        self.settle()
        feed = self._feeds.of(batches)
        while (yield from self._until_settled(purpose, feed)):
            self.settle()

    def settle(self) -> None:
        """Finishes the steps yielded so far and forgets the rows in flight, but no batch."""
        if self._unusable is not None:
            raise StepError(f"this trainer cannot be used: {self._unusable}")
        run, self._run = self._run, None
        self.shard.steps = self.steps
        if run is not None:
            try:
                run.close()
            except BaseException as error:
                self._break(error)
                raise

    def resume(self, steps: int, seed: int) -> None:
        """Goes on as the run with that seed would after that many steps, once given its weights."""
        self.steps = steps
        if seed != self.seed:
            self.seed = self.shard.seed = seed
            self.model = self._dense_model()
        self.settle()

    @contextmanager
    def changing(self, half_done: str) -> Iterator[None]:
        """If the change fails, the model is neither the old nor the new, and may not be used."""
        try:
            with self.device.blocking():
                yield
        except BaseException:
            self._unusable = half_done
            raise

    def close(self) -> None:
        try:
            if self._unusable is None:
                self.settle()
        finally:
            self._unusable = self._unusable or "it is closed"
            if not self._may_be_stuck:
                self.device.close()
                self.shard.close()
                self.network.close()

    def _dense_model(self) -> DenseModel:
        graph = self.package.dense(self.seed)  # on the host, whose random numbers define it
        with self.device.blocking():
            return DenseModel(graph, self.package.spec, self.device)

    def _until_settled(self, purpose: Purpose, feed: Feed) -> Generator[Totals, None, bool]:
        """Returns whether the run was cut short with batches still to come."""
        executor = self._executor(purpose, feed)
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
                if error_or_interrupt := executor.error or executor.interrupt:
                    raise error_or_interrupt
                return False
            feed.take()
            self.steps += purpose is Purpose.TRAIN
            yield totals
            if executor.interrupt is not None:
                raise executor.interrupt
        return True

    def _executor(self, purpose: Purpose, feed: Feed) -> Executor[Totals]:
        package, buffers, training = self.package, self._buffers, purpose is Purpose.TRAIN
        setup = Setup(
            package.spec,
            package.plan,
            self.shard.placement,
            self._kernels,
            self.model.sums_shape if training else SumsShape(),
            purpose,
            first_step=self.steps,
            seed=self.seed,
            fused=package.fused,
            attention=package.attention,
        )
        lasting = {
            Buffer.SOURCE: feed,
            Buffer.TABLE: self.shard,
            Buffer.RESIDENT: {group: self.shard.rows[group] for group in setup.resident},
            Buffer.WEIGHTS: self.model,
            Buffer.NETWORK: self.network,
        }

        def perform(operation: Operation, batch: int) -> Totals | None:
            if operation.kind in TRAINING_ONLY and not training:
                return None
            declared = buffers.lend(operation, batch, lasting)
            task = Task(setup, operation, batch, buffers.scratch[operation])
            recorder = training and self.recorder
            with recorder.span(operation, task.step) if recorder else nullcontext():
                return STAGES[operation.kind](task, **declared)

        self.model.graph.train(training)
        buffers.vacate()
        feed.taken = 0
        return Executor(package.plan, self.device, perform)

    def _break(self, error: BaseException) -> None:
        self._unusable = f"a step was left half done by {type(error).__name__}: {error}"
        self._may_be_stuck = not isinstance(error, Exception)
