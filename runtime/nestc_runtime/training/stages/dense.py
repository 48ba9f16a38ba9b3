"""The dense pass over one micro-batch, and the dense optimizer's step."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.dense.graph import MicroBatch, run_pass
from nestc_runtime.dense.modules import retest_if_due
from nestc_runtime.dense.precision import allowing_tf32
from nestc_runtime.dense.profiling import naming_statements
from nestc_runtime.fused.fusion import Fusion
from nestc_runtime.fused.lookups import Lookups
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.plan import Kind
from nestc_runtime.routing.owned import Owned
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.engine.executor import EndOfRun
from nestc_runtime.training.overflow import ROW_SCALE, measure_range
from nestc_runtime.training.stages.faults import FailedStep
from nestc_runtime.training.stages.intake import Uploaded
from nestc_runtime.training.stages.values import (
    Partials,
    PartResult,
    Routed,
    Task,
    Totals,
    stage_of,
)


@stage_of(Kind.DENSE)
def compute(
    task: Task,
    batch: Lease[Sequence[Uploaded]],
    requests: Lease[Routed],
    owned: Lease[Owned],
    weights: DenseModel,
    rows: Lease[Tensor],
    grads: Lease[Tensor],
    partials: Lease[Partials],
) -> None:
    setup, routed = task.setup, requests.get()
    shape, part = setup.sums_shape, batch.get()[task.micro_batch]
    own = partials.open(lambda x: Partials(x.viewed(shape.size, shape.view).cleared(), routed))
    gradient_size = owned.get().grads.size if setup.training else 0
    row_gradients = grads.open(lambda memory: memory.floats(gradient_size).zero_())
    if setup.training and not own.passes:
        retest_if_due(weights.graph, task.step)
    if len(part.samples) and own.failure is None:
        uses = owned.get().uses[task.micro_batch]
        lookups = Lookups(uses, setup.spec.groups, setup.kernels, rows.get())
        _run_pass(task, part, lookups, weights, own, row_gradients)
    own.passes += 1
    if setup.training and own.passes == setup.plan.micro_batches:
        _bound_row_gradients(task, row_gradients, own)
        if setup.placement.rank == 0:
            weights.buffers.offer(own.buffers, own.sums.buffers)


def _bound_row_gradients(task: Task, row_gradients: Tensor, own: Partials) -> None:
    """Summed over the ranks, these bound each row's gradient before its owner has received it.

    A rank sends a row's gradient once, or once for each use if its table sends sums.
    """
    wanted, groups = own.routed.prefetched.staged.wanted, task.setup.spec.groups
    uses = max((x.bags.most_ids for g, x in wanted.items() if groups[g].send == "sums"), default=1)
    measure_range(row_gradients, own.sums.row_range)
    own.sums.row_range.abs_().mul_(max(uses, 1) * ROW_SCALE)


def _run_pass(
    task: Task,
    part: Uploaded,
    lookups: Lookups,
    weights: DenseModel,
    own: Partials,
    row_gradients: Tensor,
) -> None:
    setup = task.setup
    tf32 = setup.training and setup.spec.tf32
    is_compiled = setup.training and setup.spec.compile  # then no statement runs by itself
    naming = nullcontext() if is_compiled else naming_statements(weights.graph)
    try:
        with torch.set_grad_enabled(setup.training), allowing_tf32(tf32), naming:
            if not setup.training:
                inputs = _micro_batch(task, part, lookups.everything(), weights, own)
                values = map_tensors(Tensor.cpu, run_pass(weights.graph, setup.pass_name, inputs))
                own.results[task.micro_batch] = PartResult(part.source.samples, values)
                return
            with weights.buffers.replaced_by(own.buffers):
                losses = _losses(task, part, lookups, weights, own)
                gradients = _backward(task, losses, lookups, weights, own)
    except Exception as failure:  # perhaps the user's module; the other ranks hear at `allreduce`
        own.failure = failure
        own.sums.loss.fill_(math.nan)
        return
    lookups.reduce(gradients, row_gradients)


@stage_of(Kind.STEP)
def step(task: Task, totals: Lease[Totals], weights: DenseModel) -> None:
    """On an accelerator the step is taken before its verdict is heard, and undone if it fails.

    The host must wait only to learn which parameters have gradients, if not all have here, or
    because the optimizer is the user's own, whose step cannot be undone.
    """
    sums = totals.get()
    if found := task.setup.rehearsal:
        overflown = weights.rehearse(sums.sums, sums.verdict().used, task.lr_factor)
        found.updates.update(f"`{name}`" for name in overflown)
        found.gradients.update(f"`{name}`" for name in weights.with_bad_gradients(sums.own.sums))
    elif sums.own.used_all and not (
        task.setup.device.shares_host_memory or weights.has_own_optimizer
    ):
        weights.back_up(task.step)
        weights.step(sums.sums, [True] * len(weights.parameters), task.lr_factor)
    elif (verdict := sums.verdict()).commits:
        weights.step(sums.sums, verdict.used, task.lr_factor)


@stage_of(Kind.YIELD)
def result(task: Task, totals: Lease[Totals]) -> Totals:
    """The one place where a steady step makes the host wait for the device."""
    sums = totals.get()
    if not (sums.verdict().commits or task.setup.rehearsal):
        raise EndOfRun(FailedStep(task.name, task.step, sums))
    return sums


def _micro_batch(
    task: Task, part: Uploaded, lookups: Sequence[Tensor], weights: DenseModel, own: Partials
) -> MicroBatch:
    first = own.routed.first_place
    return MicroBatch(
        part.floats,
        part.lengths,
        lookups,
        part.source.targets,
        places=part.samples + first,
        host_places=part.source.samples + first,
        step=task.step,
        statistics=weights.statistics_in(own.sums) if task.setup.training else {},
        attention=task.setup.attention,
        picks=task.setup.picks,
        nested=part.source.columns.nested,
    )


def _losses(
    task: Task, part: Uploaded, lookups: Lookups, weights: DenseModel, own: Partials
) -> Sequence[Tensor]:
    """The fused pass asks for each lookup in the form that its kernels take."""
    if (fused := task.setup.fused) is None:
        return weights.losses(_micro_batch(task, part, lookups.everything(), weights, own))
    backend = fused.backend.for_memory_of(own.sums.vector)
    when_added = partial(task.setup.buckets.announce, task.operation)
    fusion = Fusion(backend, lookups, weights.totals_in(own.sums), when_added)
    return fused.losses(weights.graph, _micro_batch(task, part, (), weights, own), fusion)


def _backward(
    task: Task, losses: Sequence[Tensor], lookups: Lookups, weights: DenseModel, own: Partials
) -> Sequence[Tensor | None]:
    """Each loss is divided by the global batch's count, so that gradients need only be added."""
    declared = task.setup.spec.losses
    terms = [
        total * (term.weight / max(items, 1))
        for total, term, items in zip(losses, declared, own.routed.loss_items, strict=True)
    ]
    loss = sum(terms[1:], terms[0])
    own.sums.loss.add_(loss.detach())
    if named := [x.detach() for x, term in zip(terms, declared, strict=True) if term.name]:
        own.sums.named_losses.add_(torch.stack(named))
    leaves = lookups.leaves
    if not loss.requires_grad:
        return [None] * len(leaves)
    announcing = task.setup.buckets.announcing(task.operation, own.sums.vector)
    with announcing if task.setup.fused is None else nullcontext():
        gradients = torch.autograd.grad(loss, [*leaves, *weights.parameters], allow_unused=True)
    own.used_all |= weights.accumulate(own.sums, gradients[len(leaves) :])
    return gradients[: len(leaves)]
