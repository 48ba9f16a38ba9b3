"""The dense pass over one micro-batch, and the dense optimizer's step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nestc_runtime.batches.staging import Part, Staged
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.model import DenseModel
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.stages.values import Partials, PartResult, Purpose, Routed, Task, Totals
from nestc_runtime.tables.owned import Owned
from nestc_runtime.tensors import map_tensors, on_host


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
    gradient_size = staged.grads.size if setup.training else 0
    row_gradients = grads.open(lambda memory: memory.floats(gradient_size).zero_())
    if not len(part.samples) or own.failure is not None:
        return
    part = part.landed_at(owned.get().landing_offsets)
    pooled = _look_up(task, part, rows.get())
    try:
        with torch.set_grad_enabled(setup.training):
            inputs = _micro_batch(task, part, pooled, weights, own)
            if not setup.training:
                graph = weights.graph
                run = graph.metrics if setup.purpose is Purpose.EVALUATE else graph.outputs
                values = map_tensors(Tensor.cpu, run(inputs))
                own.results[task.micro_batch] = PartResult(on_host(part.samples), values)
                return
            gradients = _backward(task, inputs, pooled, weights, own)
    except Exception as failure:  # perhaps the user's module; the other ranks hear at `allreduce`
        own.failure = failure
        own.sums.failures.fill_(1)
        return
    for group, gradient in gradients.items():
        use = part.groups[group]
        setup.kernels[group].reduce(gradient, use.uses, row_gradients, use.gradient_offsets)


def step(task: Task, totals: Lease[Totals], weights: DenseModel) -> None:
    weights.step(totals.get().sums, totals.get().used, task.lr_factor)


def result(task: Task, totals: Lease[Totals]) -> Totals:
    return totals.get()


def _look_up(task: Task, part: Part, rows: Tensor) -> dict[int, Tensor]:
    """One launch for all of a group's lookups."""
    pooled = {}
    for group, use in part.groups.items():
        shape = task.setup.spec.groups[group]
        pooled[group] = rows.new_empty(sum(use.sizes), shape.dim)
        task.setup.kernels[group].pool(rows, use.bags, pooled[group])
        pooled[group].requires_grad_(task.setup.training and not shape.frozen)
    return pooled


def _micro_batch(
    task: Task, part: Part, pooled: Mapping[int, Tensor], weights: DenseModel, own: Partials
) -> MicroBatch:
    lookups: dict[int, Tensor] = {}
    for group, use in part.groups.items():
        lookups.update(zip(use.lookups, pooled[group].split(list(use.sizes)), strict=True))
    return MicroBatch(
        part.floats,
        part.lengths,
        [lookups[place] for place in range(len(lookups))],
        part.targets,
        places=part.samples + own.routed.first_place,
        step=task.step,
        statistics=weights.statistics_in(own.sums) if task.setup.training else {},
    )


def _backward(
    task: Task, inputs: MicroBatch, pooled: Mapping[int, Tensor], weights: DenseModel, own: Partials
) -> dict[int, Tensor]:
    """Each loss is divided by the global batch's count, so that gradients need only be added."""
    terms = zip(
        weights.graph.losses(inputs), task.setup.spec.losses, own.routed.loss_items, strict=True
    )
    loss = torch.stack(
        [total * (term.weight / max(items, 1)) for total, term, items in terms]
    ).sum()
    own.sums.loss.add_(loss.detach())
    if not loss.requires_grad:
        return {}
    pooled = {group: rows for group, rows in pooled.items() if rows.requires_grad}
    gradients = torch.autograd.grad(
        loss, [*pooled.values(), *weights.parameters], allow_unused=True
    )
    weights.accumulate(own.sums, gradients[len(pooled) :])
    found = zip(pooled, gradients, strict=False)
    return {group: gradient.contiguous() for group, gradient in found if gradient is not None}
