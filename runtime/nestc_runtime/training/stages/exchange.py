"""The collectives of the frozen window: rows out, gradients back, and the dense sums."""

import math
from functools import cache as remembered

import torch
from torch import Tensor

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.dense import Sums
from nestc_runtime.plan import Kind
from nestc_runtime.routing.owned import Owned, Send
from nestc_runtime.routing.requests import EARLY, FIRST
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.overflow import measure_range
from nestc_runtime.training.stages.balancing import sent_back
from nestc_runtime.training.stages.cache import Resident, working_rows
from nestc_runtime.training.stages.values import Cache, Partials, Task, Totals, Verdict, stage_of

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@stage_of(Kind.EARLY, Kind.ROWS)
def send_rows(
    task: Task,
    owned: Lease[Owned],
    outbox: Lease[Tensor],
    rows: Lease[Tensor],
    network: Network,
    cache: Lease[Cache] | None = None,
    resident: Resident | None = None,
) -> None:
    part = EARLY if task.operation.kind is Kind.EARLY else FIRST + task.micro_batch
    sending, receiving = owned.get().outbox, owned.get().rows
    outgoing = outbox.open(lambda memory: memory.floats(sending.size))
    incoming = rows.open(lambda memory: memory.floats(receiving.size))
    held = working_rows(cache, resident)
    for group, wanted in owned.get().groups.items():
        kernels = task.setup.kernels[group]
        match wanted.sends.get(part):
            case Send(Jagged() as lists, offsets):
                kernels.gather_sums(held[group].weights, lists, outgoing, offsets)
            case Send(Tensor() as places, offsets):
                kernels.gather(held[group].weights, places, outgoing, offsets)
    among = task.setup.placement.copy_ranks
    network.exchange(*sending.pieces(outgoing, part), *receiving.pieces(incoming, part), among)


@stage_of(Kind.GRADIENTS, Kind.LATE)
def send_gradients(
    task: Task,
    owned: Lease[Owned],
    grads: Lease[Tensor],
    inbox: Lease[Tensor],
    network: Network,
) -> None:
    is_late = task.operation.kind is Kind.LATE
    part = FIRST + (task.setup.plan.late_part if is_late else task.micro_batch)
    sending, receiving = owned.get().grads, owned.get().inbox
    incoming = inbox.open(lambda memory: memory.floats(receiving.size))
    among = task.setup.placement.copy_ranks
    network.exchange(*sending.pieces(grads.get(), part), *receiving.pieces(incoming, part), among)


@stage_of(Kind.MERGE)
def merge(
    task: Task, owned: Lease[Owned], inbox: Lease[Tensor], merged: Lease[Tensor], network: Network
) -> None:
    """Add up each row's gradient over the replicas of its table."""
    merges = owned.get().merges
    sums = merged.open(lambda memory: memory.floats(merges.size))
    for group, wanted in owned.get().groups.items():
        if (rows := merges.offsets.get(group)) and wanted.arrivals is not None:
            own = sums[rows.start : rows.stop].view(len(rows), rows.step)
            task.setup.kernels[group].pool(inbox.get(), wanted.arrivals, own)
    for ranks, stretch in merges.stretches.items():
        if len(ranks) == network.size:
            network.all_reduce(sums[stretch])
        else:
            spare = merged.memory.floats(stretch.stop - stretch.start, name="spare")
            _sum_among(ranks, sums[stretch], spare, network)


@stage_of(Kind.ALLREDUCE)
def allreduce(
    task: Task, partials: Lease[Partials], totals: Lease[Totals], network: Network
) -> None:
    """Add up the dense gradients and the loss, and reach the verdict on the step.

    It may begin during the last dense pass, so it reads `partials` only through its buckets first.
    """
    setup, own, shape = task.setup, partials.get(), task.setup.sums_shape

    def summed(sums: Sums) -> Totals:
        setup.buckets.all_reduce(own.sums.vector, sums.vector, task.batch, network)
        failed = _exceeds(sums, setup.limits.tensor)
        scale, norm = _clip(sums, setup.spec.clip_norm)
        told = own.sums.loss, sums.checked, sums.used, sums.named_losses, norm
        arriving, sizes = setup.device.download(torch.cat(told)), [x.numel() for x in told]

        @remembered
        def verdict() -> Verdict:
            limits = setup.limits.values
            own_loss, numbers, used, named, norm = arriving().clone().split_with_sizes(sizes)
            checked = numbers.tolist()
            is_finite = all(map(math.isfinite, checked))
            commits = all(abs(x) < limit for x, limit in zip(checked, limits, strict=True))
            return Verdict(
                numbers[0], own_loss.item(), used.bool().tolist(), is_finite, commits, named, norm
            )

        results = [own.results[part] for part in sorted(own.results)]
        moves = own.routed.prefetched.local.rebalance
        if moves and setup.pass_name == "predict" and verdict().commits:
            results = [sent_back(task, results, moves, network)]
        return Totals(own, sums, scale, failed, verdict, results)

    totals.open(lambda memory: summed(memory.viewed(shape.size, shape.view)))


def _exceeds(sums: Sums, limits: Tensor) -> Tensor:
    """The verdict as a flag on the device. A NaN is below no limit."""
    measure_range(sums.dense, sums.dense_range)
    return ~(sums.checked.abs() < limits).all()


def _clip(sums: Sums, limit: float | None) -> tuple[Tensor, Tensor]:
    """What the gradients are multiplied by, and their norm, which is empty with no limit."""
    if limit is None:
        return torch.ones_like(sums.loss), sums.loss[:0]
    norm = (sums.gradients.square().sum() + sums.sparse_squares).sqrt()
    scale = (limit / (norm + _CLIP_EPSILON)).clamp(max=1)
    sums.gradients.mul_(scale)
    return scale, norm


def _sum_among(ranks: range, vector: Tensor, spare: Tensor, network: Network) -> None:
    """Each of them adds up one share and hands it round, so all get the same bits."""
    share = len(vector) // len(ranks)
    sizes = [share * (rank in ranks) for rank in range(network.size)]
    network.exchange(vector, sizes, spare, sizes, ranks)
    shares = spare.view(len(ranks), share)
    shares.copy_(shares.sum(0))
    network.exchange(spare, sizes, vector, sizes, ranks)
