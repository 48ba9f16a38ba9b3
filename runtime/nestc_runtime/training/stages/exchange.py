"""The collectives of the frozen window: rows out, gradients back, and the dense sums."""

import math

import torch
from torch import Tensor

from nestc_runtime.distributed.network import Network
from nestc_runtime.model.dense import Sums
from nestc_runtime.plan import Kind
from nestc_runtime.routing.owned import Owned, Send
from nestc_runtime.routing.requests import EARLY
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.balancing import sent_back
from nestc_runtime.training.stages.cache import working_rows
from nestc_runtime.training.stages.faults import end_with_fault, end_with_loss
from nestc_runtime.training.stages.values import Cache, Partials, Task, Totals

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def send_rows(
    task: Task,
    owned: Lease[Owned],
    outbox: Lease[Tensor],
    rows: Lease[Tensor],
    network: Network,
    cache: Lease[Cache] | None = None,
    resident: Cache | None = None,
) -> None:
    part = EARLY if task.operation.kind is Kind.EARLY else task.micro_batch
    sending, receiving = owned.get().outbox, owned.get().rows.layout
    outgoing = outbox.open(lambda memory: memory.floats(sending.size))
    incoming = rows.open(lambda memory: memory.floats(receiving.size))
    held = working_rows(cache, resident)
    for group, wanted in owned.get().groups.items():
        kernels = task.setup.kernels[group]
        match wanted.sends.get(part):
            case Send(Segments() as lists, offsets):
                kernels.gather_sums(held[group].weights, lists, outgoing, offsets)
            case Send(Tensor() as places, offsets):
                kernels.gather(held[group].weights, places, outgoing, offsets)
    network.exchange(*sending.pieces(outgoing, part), *receiving.pieces(incoming, part))


def send_gradients(
    task: Task,
    owned: Lease[Owned],
    grads: Lease[Tensor],
    inbox: Lease[Tensor],
    network: Network,
) -> None:
    part = task.setup.plan.late_part if task.operation.kind is Kind.LATE else task.micro_batch
    sending, receiving = owned.get().grads.layout, owned.get().inbox
    incoming = inbox.open(lambda memory: memory.floats(receiving.size))
    network.exchange(*sending.pieces(grads.get(), part), *receiving.pieces(incoming, part))


def allreduce(
    task: Task, partials: Lease[Partials], totals: Lease[Totals], network: Network
) -> None:
    """Also where a step commits: every update waits for it, and none follows a fault."""
    own = partials.get()

    def summed(vector: Tensor) -> Totals:
        sums = task.setup.sums_shape.view(vector.copy_(own.sums.vector))
        network.all_reduce(vector)
        verdict = task.scratch.download(sums.verdict)  # the host's only wait in a step
        failures, loss, _, *used = verdict.tolist()
        if failures:
            end_with_fault(task, own.failure, network)
        if not math.isfinite(loss):
            end_with_loss(task, loss, float(task.scratch.download(own.sums.loss)), network)
        results = [own.results[part] for part in sorted(own.results)]
        if own.routed.deal and task.setup.pass_name == "predict":
            results = [sent_back(task, results, own.routed.deal, network)]
        scale = _clip(sums, task.setup.spec.clip_norm)
        return Totals(sums, verdict[1].clone(), [*map(bool, used)], scale, own.routed, results)

    totals.open(lambda memory: summed(memory.floats(len(own.sums.vector))))


def _clip(sums: Sums, limit: float | None) -> Tensor:
    if limit is None:
        return torch.ones_like(sums.loss)
    norm = (sums.gradients.square().sum() + sums.sparse_squares).sqrt()
    scale = (limit / (norm + _CLIP_EPSILON)).clamp(max=1)
    sums.gradients.mul_(scale)
    return scale
