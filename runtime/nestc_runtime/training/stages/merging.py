"""Adds up each row's gradient over the copies of its table."""

from torch import Tensor

from nestc_runtime.distributed.network import Network
from nestc_runtime.routing.owned import Gradients, Owned
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.values import Task


def merge(
    task: Task, owned: Lease[Owned], inbox: Lease[Tensor], merged: Lease[Tensor], network: Network
) -> None:
    merges = owned.get().merges
    sums = merged.open(lambda memory: memory.floats(merges.size))
    for group, rows in merges.offsets.items():
        own = sums[rows.start : rows.stop].view(len(rows), rows.step)
        task.setup.kernels[group].pool(
            inbox.get(), owned.get().groups[group].gradients.arrivals, own
        )
    for replica_ranks, stretch in merges.stretches.items():
        if len(replica_ranks) == network.size:
            network.all_reduce(sums[stretch])
        else:
            spare = merged.memory.floats(stretch.stop - stretch.start, name="spare")
            _sum_among(replica_ranks, sums[stretch], spare, network)


def whole_gradients(
    wanted: Gradients, inbox: Lease[Tensor], merged: Lease[Tensor] | None
) -> tuple[Tensor, Segments]:
    """A buffer, and for each row the offsets in it that add up to the global batch's gradient."""
    if wanted.merged is None:
        return inbox.get(), wanted.arrivals
    assert merged is not None, "the compiler gives copied tables a plan with a merge"
    return merged.get(), wanted.merged


def _sum_among(replica_ranks: range, vector: Tensor, spare: Tensor, network: Network) -> None:
    """Each twin adds up one share and hands it round, so all get the same bits.

    Two all-to-alls on the one communicator keep the single order of collectives that was proved.
    """
    share = len(vector) // len(replica_ranks)
    sizes = [share * (rank in replica_ranks) for rank in range(network.size)]
    network.exchange(vector, sizes, spare, sizes)
    shares = spare.view(len(replica_ranks), share)
    shares.copy_(shares.sum(0))
    network.exchange(spare, sizes, vector, sizes)
