"""What each kind of operation costs on a cluster. docs/simulation.md lists the formulas."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nestc.simulator.events import Resource
from nestc.simulator.network import Peers, Transfer, all_reduce, all_to_all, moving
from nestc.workload import FLOAT, KEY_BYTES, DenseSize, TableLoad, Workload
from nestc_runtime.plan import HOST, Keys, Kind, Operation, Plan
from nestc_runtime.spec import Ids

_PASSES = 3  # backward costs twice what forward does
_INDEX = 8  # bytes
_PAGE = 4096  # bytes, the least that a disk reads
_HEADER = 64  # bytes of the sizes and flags that go ahead of a worker's keys
_SORTING = 256  # bytes of device memory for a key and its place, in eight passes of a radix sort


@dataclass(frozen=True)
class Cost:
    """The host launches an operation's kernels, they do its local work, and it communicates.

    The launches are those that `benchmarks.host_cost` counts, and a test keeps them so.
    """

    launches: float = 1
    local: Mapping[Resource, float] = field(default_factory=dict)  # milliseconds, taken in turn
    transfer: Transfer = field(default_factory=Transfer)
    handoffs: int = 0  # 1 if it runs on one of several streams, which on a CPU are threads

    @property
    def resource(self) -> Resource:
        """The first that it uses."""
        return next(iter(self.local), Resource.CPU)

    @property
    def local_ms(self) -> float:
        return sum(self.local.values())


class Stages:
    def __init__(
        self,
        plan: Plan,
        workload: Workload,
        dense: DenseSize,
        tables: Sequence[TableLoad] | None = None,
    ) -> None:
        """With `tables`, it prices those in place of the workload's."""
        self.plan, self.workload, self.dense = plan, workload, dense
        self._cluster = workload.cluster
        self._tables = [load for load in tables or workload.distinct_tables if load.bags]
        self._trained = [load for load in self._tables if not load.group.frozen]
        self._cached = [load for load in self._tables if not load.group.is_resident]
        self._kernels = max(_groups(self._tables), 1)
        self._summing = _groups(load for load in self._tables if load.sends_sums)
        self._ids = sum(load.ids for load in self._tables)
        self._is_split = plan.micro_batches > 1

    def costs(self) -> dict[Operation, Cost]:
        costs = {o: _COSTS[o.kind](self, o) for o in self.plan.operations}
        if len(set(self.plan.streams) - {HOST}) < 2:
            return costs
        return {o: replace(cost, handoffs=int(o.stream != HOST)) for o, cost in costs.items()}

    @property
    def batch_bytes(self) -> float:
        """Floats, and for each id its place among the rows and its bag's among the gradients."""
        floats = sum(each.size for each in self.workload.spec.inputs if "float" in each.kind)
        return FLOAT * floats * self.workload.samples + 2 * _INDEX * self._ids

    def _balance(self, operation: Operation) -> Cost:
        """Counts and costs go to all, who each deal the global batch. Then heads and ids move."""
        spec, samples, workers = self.workload.spec, self.workload.samples, self._cluster.workers
        inputs = spec.inputs_of(spec.train)
        words = sum(each.size if each.kind == "floats" else 1 for each in inputs)
        ids = sum(self.workload.length(Ids(each.name)) for each in inputs if "id" in each.kind)
        gathered = _INDEX * workers, _INDEX * samples * workers
        moved = FLOAT * words * samples, _INDEX * ids * samples
        rounds = [all_to_all(size, self._everyone, self._cluster) for size in (*gathered, *moved)]
        dealing = self._keys_on_host(samples * (workers + ids))
        return Cost(len(rounds), dealing, sum(rounds, Transfer()))

    def _prefetch(self, operation: Operation) -> Cost:
        clusters = self.plan.cluster and self._is_split
        clustering = self._keys_on_host(self._ids) if clusters else {}
        each = 21 + self._is_split * (8 + 2 * self.plan.micro_batches)
        launches = 2 + each * self._kernels + (4 + 7 * self._is_split) * self._summing
        return Cost(launches, self._keys(self._ids) | clustering)

    def _h2d(self, operation: Operation) -> Cost:
        return Cost(2, {Resource.BUS: moving(self.batch_bytes, self._cluster.bus_gb_s)})

    def _count(self, operation: Operation) -> Cost:
        size = _HEADER * self._cluster.workers
        return Cost(5, transfer=all_to_all(size, self._everyone, self._cluster))

    def _route(self, operation: Operation) -> Cost:
        """Sizes, unless they went ahead; then keys; then the keys of the other copies."""
        header = self._count(operation).transfer
        transfer = (Transfer() if self.plan.of_kind(Kind.COUNT) else header) + self._all_to_all(
            self._tables, self._requested, lambda _: KEY_BYTES
        )
        keys, rounds = sum(load.keys_asked for load in self._tables), 2
        if heard := _by_twins(self._trained, lambda x: x.copies * x.owned_for_one_copy):
            each = (all_to_all(KEY_BYTES * n, twins, self._cluster) for twins, n in heard.items())
            transfer = sum(each, transfer + header)
            keys, rounds = keys + sum(heard.values()), rounds + 2
        launches = rounds + (8 + 11 * self._is_split) * self._kernels + 4 * self._summing
        return Cost(launches, self._keys(keys), transfer)

    def _requested(self, load: TableLoad) -> float:
        """The keys; and for each vector its length if it is a sum, and its last micro-batch."""
        return load.keys_asked + load.asked(Keys()) * (load.sends_sums + self._is_split)

    def _triage(self, operation: Operation) -> Cost:
        """The keys of the first and last micro-batches are looked up, and every key answered."""
        ends = len(self.plan.of_kind(Kind.EARLY, Kind.LATE)) / self.plan.micro_batches
        keys = sum(load.served(load.keys_asked) for load in self._tables) * ends
        answers = self._all_to_all(self._tables, lambda x: x.asked(Keys()), lambda _: KEY_BYTES)
        return Cost(62 * self._kernels, self._keys(keys), answers)

    def _index(self, operation: Operation) -> Cost:
        keys = sum(load.served(load.keys_asked) + load.owned(Keys()) for load in self._tables)
        triaged = bool(self.plan.of_kind(Kind.TRIAGE))
        if not (self._is_split or triaged):
            return Cost(12 * self._kernels + 2 * self._summing, self._keys(keys))
        # The keys are sorted once more, by the exchange that carries them.
        each = 27 + 4 * self.plan.micro_batches + 12 * triaged
        return Cost(each * self._kernels + 8 * self._summing, self._keys(keys * 3 / 2))

    def _move_rows(self, operation: Operation) -> Cost:
        """Between the host's tables and the device's cache, in either direction."""
        cluster, is_retrieve = self._cluster, operation.kind is Kind.RETRIEVE
        tables = [load for load in self._cached if is_retrieve or not load.group.frozen]
        size = _row_bytes(tables, operation)
        sharing = min(cluster.workers, cluster.workers_per_host)
        on_disk = [load for load in tables if is_retrieve and load.group.store == "disk"]
        read = sum(load.owned(operation.keys) * max(load.row_bytes, _PAGE) for load in on_disk)
        local = {
            Resource.HOST_MEMORY: moving(size * sharing, cluster.host_memory_gb_s),
            Resource.DISK: moving(read * sharing, cluster.disk_gb_s),
            Resource.BUS: moving(size, cluster.bus_gb_s),
            **self._keys_on_host(sum(load.owned(operation.keys) for load in tables)),
        }
        return Cost(_groups(tables), local)

    def _sync(self, operation: Operation) -> Cost:
        copying = self._on_device(2 * _row_bytes(self._cached, operation))
        return Cost(_groups(self._cached), copying)

    def _exchange(self, operation: Operation) -> Cost:
        sends_rows = operation.kind in (Kind.EARLY, Kind.ROWS)
        tables = self._tables if sends_rows else self._trained
        moved = {id(load): load.moved(operation, self.plan) for load in tables}
        transfer = self._all_to_all(tables, lambda x: moved[id(x)], lambda x: x.vector_bytes)
        # The owner reads every row of a sum, but each gradient is only copied.
        touched = sum(
            load.served(moved[id(load)])
            * load.vector_bytes
            * (1 + (_rows_a_vector(load) if sends_rows else 0))
            for load in tables
        )
        # What a worker sends itself is copied from one buffer to the other.
        kept = sum(moved[id(load)] * load.vector_bytes * load.held for load in tables)
        return Cost(1 + sends_rows * self._kernels, self._on_device(touched + 2 * kept), transfer)

    def _dense(self, operation: Operation) -> Cost:
        """Pools the rows, runs forward and backward, and sums each row's gradient."""
        samples, dense = self.workload.samples / self.plan.micro_batches, self.dense
        pooled = sum(_vectors_pooled(load) * load.vector_bytes for load in self._tables)
        touched = (
            2 * pooled / self.plan.micro_batches + 2 * _PASSES * FLOAT * samples * dense.floats
        )
        arithmetic = 2 * _PASSES * samples * dense.products / (self._cluster.compute_tflops * 1e9)
        memory = moving(touched + 2 * FLOAT * dense.parameters, self._cluster.device_memory_gb_s)
        launches = _PASSES * dense.launches + 2 * self._kernels
        return Cost(launches, {Resource.COMPUTE: arithmetic + memory})

    def _merge(self, operation: Operation) -> Cost:
        """An all-reduce if every worker is a twin, and otherwise two all-to-alls."""
        sizes, transfer = _by_twins(self._trained, _gradient_bytes), Transfer()
        for twins, size in sizes.items():
            if twins == self._everyone:
                transfer += all_reduce(size, twins, self._cluster)
            else:
                transfer += sum([all_to_all(size, twins, self._cluster)] * 2, Transfer())
        copied = [load for load in self._trained if load.copies > 1]
        touched = sum(map(_inbox_bytes, copied)) + sum(sizes.values())
        return Cost(self._kernels, self._on_device(touched), transfer)

    def _norm(self, operation: Operation) -> Cost:
        return Cost(self._kernels, self._on_device(self._summed_bytes))

    def _allreduce(self, operation: Operation) -> Cost:
        size = FLOAT * self.dense.parameters
        transfer = all_reduce(size, self._everyone, self._cluster)
        return Cost(10, self._on_device(2 * size), transfer)

    def _update(self, operation: Operation) -> Cost:
        own = _row_bytes(self._trained, operation)
        share = own / max(_row_bytes(self._trained, Operation(Kind.UPDATE)), 1)
        return Cost(3 * self._kernels, self._on_device(share * self._summed_bytes + 2 * own))

    def _step(self, operation: Operation) -> Cost:
        return Cost(13, self._on_device(2 * _PASSES * FLOAT * self.dense.parameters))

    def _read(self, operation: Operation) -> Cost:
        copying = moving(self.batch_bytes, self._cluster.host_memory_gb_s)
        return Cost(local={Resource.CPU: copying})

    @property
    def _everyone(self) -> Peers:
        return Peers(self._cluster.workers)

    def _keys(self, count: float) -> dict[Resource, float]:
        return self._on_device(count * _SORTING)

    def _keys_on_host(self, count: float) -> dict[Resource, float]:
        return {Resource.CPU: count * self._cluster.key_ns / 1e6}

    def _on_device(self, size: float) -> dict[Resource, float]:
        return {Resource.DEVICE_MEMORY: moving(size, self._cluster.device_memory_gb_s)}

    @property
    def _summed_bytes(self) -> float:
        """Read to get each row's whole gradient."""
        return sum(_gradient_bytes(x) if x.copies > 1 else _inbox_bytes(x) for x in self._trained)

    def _all_to_all(
        self,
        tables: Sequence[TableLoad],
        count: Callable[[TableLoad], float],
        size: Callable[[TableLoad], float],
    ) -> Transfer:
        """Inside a copy. It lasts as long as the busier direction of the busiest worker's link."""
        sharded = [load for load in tables if load.span > 1]
        asked = sum(count(load) * size(load) for load in sharded)
        served = sum(load.served(count(load)) * size(load) for load in sharded)
        span = max((load.span for load in sharded), default=1)
        return all_to_all(max(asked, served), Peers(span), self._cluster)


def _groups(tables: Iterable[TableLoad]) -> int:
    return len({id(load.group) for load in tables})


def _by_twins(
    tables: Iterable[TableLoad], size: Callable[[TableLoad], float]
) -> dict[Peers, float]:
    """Totals for each set of workers that hold the same rows."""
    sizes: dict[Peers, float] = defaultdict(float)
    for load in (load for load in tables if load.copies > 1):
        sizes[Peers(load.copies, load.span)] += size(load)
    return sizes


def _inbox_bytes(load: TableLoad) -> float:
    return load.served(load.keys_asked) * load.vector_bytes


def _gradient_bytes(load: TableLoad) -> float:
    return load.owned(Keys()) * load.vector_bytes


def _rows_a_vector(load: TableLoad) -> float:
    return load.ids / max(load.asked(Keys()), 1) if load.sends_sums else 1


def _vectors_pooled(load: TableLoad) -> float:
    return load.asked(Keys()) if load.sends_sums else load.ids


def _row_bytes(tables: Iterable[TableLoad], operation: Operation) -> float:
    return sum(load.owned(operation.keys) * load.row_bytes for load in tables)


_COSTS: Mapping[Kind, Callable[[Stages, Operation], Cost]] = {
    Kind.READ: Stages._read,
    Kind.BALANCE: Stages._balance,
    Kind.PREFETCH: Stages._prefetch,
    Kind.H2D: Stages._h2d,
    Kind.COUNT: Stages._count,
    Kind.ROUTE: Stages._route,
    Kind.TRIAGE: Stages._triage,
    Kind.INDEX: Stages._index,
    Kind.RETRIEVE: Stages._move_rows,
    Kind.SYNC: Stages._sync,
    Kind.EARLY: Stages._exchange,
    Kind.ROWS: Stages._exchange,
    Kind.DENSE: Stages._dense,
    Kind.GRADIENTS: Stages._exchange,
    Kind.LATE: Stages._exchange,
    Kind.MERGE: Stages._merge,
    Kind.NORM: Stages._norm,
    Kind.ALLREDUCE: Stages._allreduce,
    Kind.UPDATE: Stages._update,
    Kind.STEP: Stages._step,
    Kind.YIELD: lambda stages, operation: Cost(),
    Kind.WRITEBACK: Stages._move_rows,
}
