"""The replicated half of the model: the dense graph, its optimizer and their flat sums."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import foreach_add_, foreach_copy_
from nestc_runtime.dense.buffers import InexactBuffers
from nestc_runtime.dense.graph import DenseGraph, Statistical, public_name
from nestc_runtime.dense.state import graph_state, load_graph_state
from nestc_runtime.devices import Device
from nestc_runtime.model.optimizer import DenseOptimizer, MakeOptimizer
from nestc_runtime.spec import Spec


@dataclass(frozen=True)
class Sums:
    """Views of one vector, so that all that a step adds up over ranks is one AllReduce."""

    vector: Tensor
    loss: Tensor  # NaN if this rank's pass has failed
    row_range: Tensor  # two bounds on any row's gradient: see `training.overflow`
    dense_range: Tensor  # the least and the greatest of `dense`, once it has been summed
    sparse_squares: Tensor  # the squared norm of the rows' gradients
    named_losses: Tensor  # the terms of the loss that have names
    used: Tensor  # by parameter; torch's optimizers leave alone one that got no gradient
    buffers: Tensor  # rank 0's, of the modules that are not exact
    gradients: Tensor
    statistics: Tensor
    totals: dict[Tensor, Tensor] = field(default_factory=dict)  # see `DenseModel.totals_in`

    def cleared(self) -> Self:
        self.vector.zero_()
        return self

    @cached_property
    def checked(self) -> Tensor:
        """The loss and the two ranges, which decide whether the step commits."""
        return self.vector[:5]

    @cached_property
    def dense(self) -> Tensor:
        """The gradients and the statistics."""
        return self.vector[len(self.vector) - len(self.gradients) - len(self.statistics) :]


@dataclass(frozen=True)
class SumsShape:
    parameters: int = 0
    gradients: int = 0
    statistics: int = 0
    named_losses: int = 0
    buffers: int = 0

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def view(self, vector: Tensor) -> Sums:
        views: Sequence[Any] = vector.split_with_sizes(self._sizes)
        return Sums(vector, *views)

    @property
    def _sizes(self) -> list[int]:
        others = self.named_losses, self.parameters, self.buffers, self.gradients, self.statistics
        return [1, 2, 2, 1, *others]


class DenseModel:
    def __init__(
        self, graph: DenseGraph, spec: Spec, device: Device, make: MakeOptimizer | None = None
    ) -> None:
        self.graph = graph.to(device.location)
        self.losses = device.compile(graph.losses) if spec.compile else graph.losses
        if spec.autocast:
            self.losses = torch.autocast(device.location.type, torch.bfloat16)(self.losses)
        trained = {name: x for name, x in self.named_parameters().items() if x.requires_grad}
        self.parameters = list(trained.values())
        self.optimizer = DenseOptimizer(trained, spec.dense_optimizer, make) if trained else None
        self.has_own_optimizer = self.optimizer is not None and self.optimizer.is_own
        self._statistical = [layer for layer in graph.modules() if isinstance(layer, Statistical)]
        self._gradient_sizes = [parameter.numel() for parameter in self.parameters]
        self._statistics_sizes = [layer.statistics_size for layer in self._statistical]
        self.buffers = InexactBuffers(graph)
        self._backup = _Backup()
        self._flags: dict[tuple[bool, ...], Tensor] = {}
        self.sums_shape = SumsShape(
            len(self.parameters),
            sum(self._gradient_sizes),
            sum(self._statistics_sizes),
            sum(term.name is not None for term in spec.losses),
            self.buffers.size,
        )

    def statistics_in(self, sums: Sums) -> dict[nn.Module, Tensor]:
        return dict(
            zip(self._statistical, _cut(sums.statistics, self._statistics_sizes), strict=True)
        )

    def totals_in(self, sums: Sums) -> Mapping[Tensor, Tensor]:
        """Each parameter's gradient so far."""
        if not sums.totals:
            pairs = zip(self.parameters, _cut(sums.gradients, self._gradient_sizes), strict=True)
            sums.totals.update({x: total.view(x.shape) for x, total in pairs})
        return sums.totals

    def accumulate(self, sums: Sums, gradients: Sequence[Tensor | None]) -> bool:
        """Returns whether every parameter has one. One that is its own total is added already."""
        found = [
            (total, x.to_dense())
            for total, x in zip(self.totals_in(sums).values(), gradients, strict=True)
            if x is not None and not (x.layout == total.layout and x.data_ptr() == total.data_ptr())
        ]
        used = tuple(gradient is not None for gradient in gradients)
        if used not in self._flags:  # making it waits for the device
            self._flags[used] = sums.used.new_tensor(used)
        totals, terms = zip(*found, (sums.used, self._flags[used]), strict=True)
        foreach_add_(totals, terms)
        return all(used)

    def step(self, sums: Sums, used: Sequence[bool], lr_factor: float) -> None:
        for layer, totals in zip(self._statistical, self.statistics_in(sums).values(), strict=True):
            layer.commit(totals)
        self.buffers.commit(sums.buffers)
        if self.optimizer is None:
            return
        for (parameter, total), is_used in zip(self.totals_in(sums).items(), used, strict=True):
            # An alias, since `totals_in` keeps its own, and a user's optimizer may set `.data`.
            parameter.grad = total.detach().to(parameter.dtype) if is_used else None
        self.optimizer.step(lr_factor)

    def back_up(self, step: int) -> None:
        """Keeps all that the next `step` changes, so that `undo` can put it back.

        That is known only of the language's optimizers, so the user's own waits for the verdict.
        """
        state = {x: dict(kept) for x, kept in self._optimizer_state.items()}
        tensors = [x for kept in state.values() for x in kept.values() if isinstance(x, Tensor)]
        self._backup.take(step, state, [*self.parameters, *tensors, *self._statistics])

    def undo(self, step: int) -> None:
        """Does nothing if that step was never taken."""
        if self._backup.step == step:
            self._backup.restore(self._optimizer_state)

    def with_bad_gradients(self, sums: Sums) -> list[str]:
        """The parameters whose gradients are not finite. This waits for the device."""
        totals, named = self.totals_in(sums), self.named_parameters().items()
        return [name for name, x in named if x in totals and not totals[x].isfinite().all()]

    def rehearse(self, sums: Sums, used: Sequence[bool], lr_factor: float) -> set[str]:
        """Takes a step and undoes it. Returns the weights that it, or their state, overflowed."""
        before = self._not_finite()
        self._backup.take(-1, {}, [*self.parameters, *self._statistics])
        with self.optimizer.rehearsing() if self.optimizer else nullcontext():
            self.step(sums, used, lr_factor)
            after = self._not_finite()
        self._backup.restore({})
        return after - before

    @property
    def _optimizer_state(self) -> dict[Tensor, dict[str, Any]]:
        return self.optimizer.torch.state if self.optimizer else {}

    @property
    def _statistics(self) -> list[Tensor]:
        return [x for layer in self._statistical for x in layer.buffers()] + self.buffers.tensors()

    def _not_finite(self) -> set[str]:
        state = self.optimizer_state()
        tensors = {
            name: [x, *state.get(name, {}).values()] for name, x in self.named_parameters().items()
        }
        tensors |= {public_name(self.graph, key): [x] for key, x in self.graph.named_buffers()}
        strided = ((n, x) for n, own in tensors.items() for x in own if x.layout == torch.strided)
        return {name for name, x in strided if not x.isfinite().all()}

    def state_dict(self) -> dict[str, Tensor]:
        """The graph's own tensors, under the names that the program gives them."""
        return graph_state(self.graph)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in those that are given."""
        load_graph_state(self.graph, state)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {public_name(self.graph, key): x for key, x in self.graph.named_parameters()}

    def optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        """The optimizer's own tensors, by parameter."""
        return self.optimizer.tensors() if self.optimizer else {}


class _Backup:
    step: int | None = None

    def __init__(self) -> None:
        self._state: dict[Tensor, dict[str, Any]] = {}
        self._copies: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def take(self, step: int, state: dict[Tensor, dict[str, Any]], tensors: list[Tensor]) -> None:
        self.step, self._state, had = step, state, self._copies
        self._copies = {x: had[x] if x in had else torch.empty_like(x) for x in tensors}
        alike = defaultdict(list)  # a list of one device and type takes one launch
        for tensor in tensors:
            alike[tensor.is_cpu, tensor.dtype].append(tensor)
        for sources in alike.values():
            foreach_copy_([self._copies[x] for x in sources], sources)

    @torch.no_grad()
    def restore(self, state: dict[Tensor, dict[str, Any]]) -> None:
        for tensor, copy in self._copies.items():
            tensor.copy_(copy)
        state.clear()
        state.update(self._state)
        self.step = None


def _cut(vector: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return vector.split_with_sizes(sizes) if sizes else ()
