"""The dense pass over one micro-batch, and the dense optimizer's step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.dense.graph import MicroBatch, run_pass
from nestc_runtime.dense.lists import Lengths
from nestc_runtime.dense.precision import allowing_tf32
from nestc_runtime.fused.fusion import Fusion
from nestc_runtime.fused.lookups import Lookups
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.routing.owned import Owned
from nestc_runtime.routing.staging import Part, Staged
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.values import Partials, PartResult, Routed, Task, Totals


def compute(
    task: Task,
    batch: Lease[Staged],
    requests: Lease[Routed],
    owned: Lease[Owned],
    weights: DenseModel,
    rows: Lease[Tensor],
    grads: Lease[Tensor],
    partials: Lease[Partials],
) -> None:
    setup, staged, routed = task.setup, batch.get(), requests.get()
    shape, part = setup.sums_shape, staged.parts[task.micro_batch]
    own = partials.open(
        lambda memory: Partials(shape.view(memory.floats(shape.size).zero_()), routed)
    )
    gradient_size = owned.get().grads.layout.size if setup.training else 0
    row_gradients = grads.open(lambda memory: memory.floats(gradient_size).zero_())
    if not len(part.samples) or own.failure is not None:
        return
    part = part.laid_out(owned.get().rows.offsets, owned.get().grads.offsets)
    lookups = Lookups(part.groups, setup.spec.groups, setup.kernels, rows.get())
    tf32 = setup.training and setup.spec.tf32
    try:
        with torch.set_grad_enabled(setup.training), allowing_tf32(tf32):
            if not setup.training:
                inputs = _micro_batch(task, part, lookups.everything(), weights, own)
                values = map_tensors(Tensor.cpu, run_pass(weights.graph, setup.pass_name, inputs))
                own.results[task.micro_batch] = PartResult(
                    torch.from_numpy(part.host_samples), values
                )
                return
            losses = _losses(task, part, lookups, weights, own)
            gradients = _backward(task, losses, lookups, weights, own)
    except Exception as failure:  # perhaps the user's module; the other ranks hear at `allreduce`
        own.failure = failure
        own.sums.failures.fill_(1)
        return
    lookups.reduce(gradients, row_gradients)


def step(task: Task, totals: Lease[Totals], weights: DenseModel) -> None:
    weights.step(totals.get().sums, totals.get().used, task.lr_factor)


def result(task: Task, totals: Lease[Totals]) -> Totals:
    return totals.get()


def _micro_batch(
    task: Task, part: Part, lookups: Sequence[Tensor], weights: DenseModel, own: Partials
) -> MicroBatch:
    first, on_host = own.routed.first_place, part.host_lengths
    return MicroBatch(
        part.floats,
        {name: Lengths(x, torch.from_numpy(on_host[name])) for name, x in part.lengths.items()},
        lookups,
        part.targets,
        places=part.samples + first,
        host_places=torch.from_numpy(part.host_samples + first),
        step=task.step,
        statistics=weights.statistics_in(own.sums) if task.setup.training else {},
        attention=task.setup.attention,
    )


def _losses(
    task: Task, part: Part, lookups: Lookups, weights: DenseModel, own: Partials
) -> Sequence[Tensor]:
    """The fused pass asks for each lookup in the form that its kernels take."""
    if (fused := task.setup.fused) is None:
        return weights.losses(_micro_batch(task, part, lookups.everything(), weights, own))
    backend = fused.backend.for_memory_of(own.sums.vector)
    fusion = Fusion(backend, lookups, weights.totals_in(own.sums))
    return fused.losses(weights.graph, _micro_batch(task, part, (), weights, own), fusion)


def _backward(
    task: Task, losses: Sequence[Tensor], lookups: Lookups, weights: DenseModel, own: Partials
) -> Sequence[Tensor | None]:
    """Each loss is divided by the global batch's count, so that gradients need only be added."""
    terms = zip(losses, task.setup.spec.losses, own.routed.loss_items, strict=True)
    first, *others = (total * (term.weight / max(items, 1)) for total, term, items in terms)
    loss = sum(others, first)
    own.sums.loss.add_(loss.detach())
    leaves = lookups.leaves
    if not loss.requires_grad:
        return [None] * len(leaves)
    gradients = torch.autograd.grad(loss, [*leaves, *weights.parameters], allow_unused=True)
    weights.accumulate(own.sums, gradients[len(leaves) :])
    return gradients[: len(leaves)]
