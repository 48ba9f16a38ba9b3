"""Tests that a model's loss is the same however its batch is split.

Such a model gives one loss for a batch, and no value for each sample. So the experiments compare
that loss, and each sample's gradient, between a batch and its parts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from nestc_runtime.batches.nested import NestedBatch, tokens_of
from nestc_runtime.core.internals import BatchNormBase, DropoutBase
from nestc_runtime.dense.compiling import uncompiled
from nestc_runtime.dense.modules import tested
from nestc_runtime.errors import ModuleError, NestError

_NOT_EXACT = (
    "pass `exact=False` to train it as DDP with gradient accumulation would, with a result that "
    "depends on the number of ranks and micro-batches"
)
_CUTS = (0, 3, 8)  # a small part differs the most from the whole, if anything does
_FEWEST_SAMPLES = 12  # a smaller batch is repeated
_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 1e-2  # rounding differs with the batch's size, by far less


class Rows(NamedTuple):
    """Names one lookup."""

    table: str
    feature: str
    is_summed: bool


@dataclass(frozen=True)
class FetchedBatch:
    batch: NestedBatch
    rows: Mapping[Rows, Tensor]
    device: torch.device

    def take(self, samples: Tensor) -> Self:
        """Some samples, with rows that are outside autograd's graph."""
        rows = {key: x.detach()[self._places(key, samples)] for key, x in self.rows.items()}
        return replace(self, batch=self.batch.take(samples), rows=rows)

    def largest(self, values: Mapping[Rows, Tensor]) -> Tensor:
        """For each sample, the largest magnitude in its rows of these values."""
        result, samples = torch.zeros(self.batch.samples), torch.arange(self.batch.samples)
        for key, x in values.items():
            owners = samples.repeat_interleave(1 if key.is_summed else self._starts(key).diff())
            result.scatter_reduce_(0, owners, x.abs().amax(1).cpu(), "amax")
        return result

    def _places(self, key: Rows, samples: Tensor) -> Tensor:
        starts = self._starts(key)
        places = samples if key.is_summed else tokens_of(starts[samples], starts.diff()[samples])
        return places.to(self.device)

    def _starts(self, key: Rows) -> Tensor:
        for lists, number in self.batch.features.get(key.feature, ()):
            return lists.starts[number]
        return torch.zeros(self.batch.samples + 1, dtype=torch.int64)


Total = Callable[[FetchedBatch], Tensor]
"""The model's loss, times its number of terms."""


def refuse_known_layers(model: nn.Module) -> None:
    for path, part in model.named_modules():
        what = f"`{path}` is a {type(part).__name__}"
        if part.training and isinstance(part, BatchNormBase):
            raise ModuleError(f"the model mixes samples: {what}\nhelp: {_NOT_EXACT}")
        if part.training and _dropout_of(part) > 0:
            also = "" if isinstance(part, DropoutBase) else " with dropout"
            raise ModuleError(f"the model is random: {what}{also}\nhelp: {_NOT_EXACT}")


def require_exact(model: nn.Module, fetched: FetchedBatch, total: Total) -> None:
    """Raises `ModuleError` if an experiment fails. They run at first, and then ever more rarely."""
    if model not in tested:
        with torch.autocast(fetched.device.type, enabled=False):
            _experiment(model, fetched, total)
        tested.add(model)


def _dropout_of(part: nn.Module) -> float:
    if isinstance(part, nn.MultiheadAttention | nn.RNNBase):
        return part.dropout if getattr(part, "num_layers", 2) > 1 else 0
    return float(part.p) if isinstance(part, DropoutBase) else 0


@uncompiled
def _experiment(model: nn.Module, fetched: FetchedBatch, total: Total) -> None:
    samples = max(fetched.batch.samples, _FEWEST_SAMPLES)
    whole = fetched.take(torch.arange(samples) % fetched.batch.samples)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    loss, gradients = _run(whole, total)
    for name, buffer in model.named_buffers():
        if name in before and not _is_same(before[name], buffer):
            raise ModuleError(f"the model keeps statistics: `{name}` changes\nhelp: {_NOT_EXACT}")
    again, gradients_again = _run(whole, total)
    if _losses_differ(loss, [again]) or _mostly_differ(gradients, gradients_again):
        raise ModuleError(f"the model is random: one batch gave two results\nhelp: {_NOT_EXACT}")
    parts = [torch.arange(*ends) for ends in pairwise([*_CUTS, samples])]
    try:
        results = [_run(whole.take(part), total) for part in parts]
    except NestError:
        raise
    except Exception as error:
        raise _mixes(f"it fails on part of a batch ({type(error).__name__}: {error})") from error
    if _losses_differ(loss, [own for own, _ in results]):
        raise _mixes("a batch and its parts gave different losses")
    for part, (_, own) in zip(parts, results, strict=True):
        if _mostly_differ(gradients.take(part), own):
            raise _mixes("a batch and its parts gave different gradients")


def _run(fetched: FetchedBatch, total: Total) -> tuple[float, FetchedBatch]:
    """The loss, and the batch with each row's gradient in the row's place."""
    leaves = {key: rows.detach().requires_grad_() for key, rows in fetched.rows.items()}
    loss = total(replace(fetched, rows=leaves))
    gradients = tuple(map(torch.zeros_like, leaves.values()))
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return float(loss.detach()), replace(fetched, rows=dict(zip(leaves, gradients, strict=True)))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _losses_differ(whole: float, parts: list[float]) -> bool:
    return abs(whole - sum(parts)) > _TOLERANCE * sum(map(abs, parts)) + 1e-6


def _mostly_differ(a: FetchedBatch, b: FetchedBatch) -> bool:
    """Rounding can tip a ReLU in a few samples, and is all there is to a gradient that cancels."""
    sizes = torch.maximum(a.largest(a.rows), a.largest(b.rows))
    gaps = a.largest({key: x.detach() - b.rows[key].detach() for key, x in a.rows.items()})
    differing = int((gaps > _GRADIENT_TOLERANCE * sizes + 1e-7).sum())
    return differing > max(int(sizes.count_nonzero()) / 2, 1)


def _mixes(evidence: str) -> ModuleError:
    return ModuleError(
        f"the model's loss is not a mean of terms that each belong to one sample: {evidence}\n"
        "help: if it is a mean over tokens or unmasked samples, pass `count=`, a function that "
        "gives their number in a batch; if it is a sum, return the mean; if the model mixes "
        f"samples, {_NOT_EXACT}"
    )
