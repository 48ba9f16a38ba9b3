"""The dense all-reduce in buckets, so that it overlaps the last backward pass.

A bucket is one large weight's gradient, which is announced as soon as it is complete.
The buckets and their order follow from the model alone, so every rank makes the same collectives,
with the same bits, whatever the timing. All else is summed together when the pass has ended.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from nestc_runtime.distributed.network import Network
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.plan import HOST, Kind, Operation, Plan, Wait
from nestc_runtime.training.engine.progress import Progress

FEWEST_FLOATS = 2**16  # fewer are not worth a collective of their own
_MOST_BUCKETS = 16


@dataclass(frozen=True)
class Buckets:
    places: Mapping[Tensor, slice] = field(default_factory=dict)
    """By weight, its stretch of `Sums.vector`. The last layer comes first, as its gradient does."""
    progress: Progress | None = None

    @classmethod
    def of(cls, dense: DenseModel, plan: Plan, ranks: int) -> Self:
        """For the streams of a CPU, which are threads and so can wait for each other's parts."""
        shape, wait = dense.sums_shape, _wait_for_last_pass(plan)
        # Three ranks' order of addition depends on the cuts, which must not change with the plan.
        if ranks == 1 or (ranks == 2 and wait is None):
            return cls()
        fewest = max(FEWEST_FLOATS, shape.gradients // _MOST_BUCKETS)
        first = shape.size - shape.statistics - shape.gradients
        starts = accumulate((x.numel() for x in dense.parameters), initial=first)
        large = [
            (weight, slice(start, start + weight.numel()))
            for weight, start in zip(dense.parameters, starts, strict=False)
            if weight.numel() >= fewest
        ]
        return cls(dict(reversed(large)), Progress(wait) if large and wait else None)

    def announce(self, operation: Operation, weight: Tensor) -> None:
        """That dense pass has added all that it will to this weight's gradient."""
        if self.progress and operation == self.progress.wait.target and weight in self.places:
            self.progress.announce(self.places[weight].start)

    @contextmanager
    def announcing(self, operation: Operation, own: Tensor) -> Iterator[None]:
        """For a backward pass with no fused layers, where autograd tells when a gradient is whole.

        It is added to `own` then, and that total stands for it, as a fused layer's does.
        """

        def add(weight: Tensor, gradient: Tensor) -> Tensor | None:
            if gradient.layout != torch.strided or gradient.dtype != own.dtype:
                return None
            total = own[self.places[weight]].view(weight.shape).add_(gradient)
            self.announce(operation, weight)
            return total

        with ExitStack() as hooks:
            if self.progress and operation == self.progress.wait.target:
                for weight in self.places:
                    hooks.enter_context(weight.register_hook(partial(add, weight)))
            yield

    def all_reduce(self, own: Tensor, total: Tensor, batch: int, network: Network) -> None:
        """`total` becomes the sum of all ranks' `own`."""
        if not self.places:
            network.all_reduce(total.copy_(own))
            return
        finishes = []
        for place in self.places.values():
            if self.progress:
                self.progress.await_part(batch, place.start)
            finishes.append(network.start_all_reduce(own[place], total[place]))
        if self.progress:
            self.progress.await_all(batch)
        edges = sorted(edge for x in self.places.values() for edge in (x.start, x.stop))
        sources, targets = (vector.tensor_split(edges)[::2] for vector in (own, total))
        own_rest = torch.cat(sources)
        finishes.append(network.start_all_reduce(own_rest, rest := torch.empty_like(own_rest)))
        for finish in finishes:
            finish()
        for target, summed in zip(targets, rest.split([len(x) for x in targets]), strict=True):
            target.copy_(summed)


def _wait_for_last_pass(plan: Plan) -> Wait | None:
    """The all-reduce has none if it shares that pass's stream, or follows its row gradients."""
    (allreduce,), last = plan.of_kind(Kind.ALLREDUCE), plan.of_kind(Kind.DENSE)[-1]
    if HOST in (allreduce.stream, last.stream) or allreduce.lead != last.lead:
        return None
    wait = Wait(allreduce, last, distance=0)
    return wait if wait in plan.waits else None
