"""The memory that the busiest worker needs, and whether the cluster has it."""

from collections.abc import Mapping
from dataclasses import dataclass

from nestc.cluster import GB, Cluster
from nestc.simulator.stages import Stages
from nestc.workload import FLOAT, TableLoad, Workload
from nestc_runtime.errors import NestError
from nestc_runtime.plan import Buffer, Keys

_STATE_COPIES = {"sgd": 1, "adagrad": 1}  # of the dense weights; the Adams keep two


class DoesNotFit(NestError):
    """A program needs more memory than the cluster has."""


@dataclass(frozen=True)
class Memory:
    """One worker's bytes, by what they hold."""

    device: Mapping[str, float]
    host: Mapping[str, float]

    def to_json(self) -> dict[str, float]:
        return {
            f"{place}_gb": sum(parts.values()) / GB
            for place, parts in (("device", self.device), ("host", self.host))
        }

    def fits(self, cluster: Cluster) -> bool:
        try:
            self.check(cluster)
        except DoesNotFit:
            return False
        return True

    def check(self, cluster: Cluster) -> None:
        sharing = min(cluster.workers, cluster.workers_per_host)
        advice = "more workers, fewer `groups`, 16-bit tables or `store = disk`"
        _check(self.host, sharing, cluster.host_memory_gb, "host", advice)
        advice = "more workers or `micro_batches`, less `lookahead` or `batch`, or `store = memory`"
        _check(self.device, 1, cluster.device_memory_gb, "device", advice)


def memory_of(stages: Stages) -> Memory:
    plan, workload, dense = stages.plan, stages.workload, stages.dense
    slots, tables = plan.ring_size, [load for load in workload.distinct_tables if load.bags]
    asked = sum(load.asked(Keys()) * load.vector_bytes for load in tables)
    served = sum(load.served(load.asked(Keys())) * load.vector_bytes for load in tables)
    cached = sum(x.owned(Keys()) * x.row_bytes for x in tables if not x.group.is_resident)
    looked_up = sum(x.count * bags.count * x.vector_bytes for x in tables for bags in x.bags)
    merged = sum(x.owned(Keys()) * x.vector_bytes for x in tables if x.copies > 1)
    state = _STATE_COPIES.get(workload.spec.dense_optimizer.name, 2)
    copies = 1 + state + slots(Buffer.PARTIALS) + slots(Buffer.TOTALS)
    device = {
        "tables": _stored(workload, "device"),
        "dense model": copies * FLOAT * dense.parameters,
        "activations": (FLOAT * dense.floats * workload.samples + looked_up) / plan.micro_batches,
        "row caches": slots(Buffer.CACHE) * cached,
        "exchange buffers": asked * (slots(Buffer.ROWS) + slots(Buffer.GRADS))
        + served * (slots(Buffer.OUTBOX) + slots(Buffer.INBOX))
        + 2 * merged * slots(Buffer.MERGED),  # with room to receive the other copies'
        "batches": slots(Buffer.BATCH) * stages.batch_bytes,
    }
    dealt_slots = slots(Buffer.DEALT) if plan.balances else 0
    batches = (slots(Buffer.RAW) + dealt_slots + slots(Buffer.STAGED)) * stages.batch_bytes
    host = {"tables": _stored(workload, "memory"), "batches": batches}
    if workload.cluster.device == "cpu":
        return Memory({}, {name: size + host.get(name, 0) for name, size in device.items()})
    return Memory(device, host)


def _stored(workload: Workload, store: str) -> float:
    """The most bytes of tables that any worker, not only the busiest, keeps in that store."""

    def size(load: TableLoad) -> float:
        rows = load.table.rows or sum(keys for keys, _ in load.popularity.bands)
        if load.table.evict_after:
            rows = load.popularity.distinct(load.table.evict_after * load.workers * load.draws)
        return (
            rows
            * load.row_bytes
            * (("device" if load.group.is_resident else load.group.store) == store)
        )

    split = sum(size(load) * load.held for load in workload.tables if not load.is_whole)
    whole = (sum(map(size, own)) for own in workload.by_owner(workload.tables))
    return split + max(whole, default=0)


def _check(parts: Mapping[str, float], workers: int, has: float, place: str, advice: str) -> None:
    needs = {name: workers * size / GB for name, size in parts.items()}
    if sum(needs.values()) > has:
        notable = (name for name in needs if needs[name] > sum(needs.values()) / 100)
        largest = sorted(notable, key=needs.__getitem__, reverse=True)[:3]
        listed = ", ".join(f"{name} {needs[name]:,.4g} GB" for name in largest)
        raise DoesNotFit(
            f"this does not fit: each {place} needs {sum(needs.values()):,.4g} GB of memory "
            f"({listed}), and `{place}_memory_gb` is {has:,g}\nhelp: try {advice}"
        )
