"""Each loss is the sum, over samples or tokens, of an item's mean over its width.

Sums add up over micro-batches and ranks, and the runtime divides by the global count. Every loss
takes a `sample_weight` and a `mask`, each `[items, 1]`.
"""

import math
from collections.abc import Callable
from typing import TypedDict, Unpack

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.dense.precision import in_float32

_EPS = 1e-6  # the least norm by which a cosine divides


class Weighting(TypedDict, total=False):
    sample_weight: Tensor
    mask: Tensor


def total(terms: Tensor, sample_weight: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """The sum of `[items, width]` terms' means over their width."""
    if sample_weight is not None:
        terms = _kept(terms, mask) * _kept(sample_weight, mask)
    elif mask is not None:
        terms = _kept(terms, mask)
    return _over_width(terms.sum(), terms.shape[1])


@in_float32
def average(x: Tensor, **weighting: Unpack[Weighting]) -> Tensor:
    return total(x, **weighting)


def bce(logits: Tensor, labels: Tensor, **weighting: Unpack[Weighting]) -> Tensor:
    return _elementwise(functional.binary_cross_entropy_with_logits, logits, labels, weighting)


def mse(predictions: Tensor, targets: Tensor, **weighting: Unpack[Weighting]) -> Tensor:
    return _elementwise(functional.mse_loss, predictions, targets, weighting)


def cross_entropy(
    logits: Tensor, classes: Tensor, absent: Tensor | None = None, **weighting: Unpack[Weighting]
) -> Tensor:
    """A sample whose class is `absent`, being the last of an empty list, adds nothing."""
    if absent is not None:
        classes = classes.masked_fill(absent, -1)
    if not weighting:
        return functional.cross_entropy(logits, classes, ignore_index=-1, reduction="sum")
    logits = _kept(logits, weighting.get("mask"))
    terms = functional.cross_entropy(logits, classes, ignore_index=-1, reduction="none")
    return total(terms.unsqueeze(1), **weighting)


@in_float32
def in_batch_softmax(
    u: Tensor,
    v: Tensor,
    places: Tensor,
    *,
    group: int,
    temperature: float,
    ids: Tensor | None = None,
    absent: Tensor | None = None,
    log_q: Tensor | None = None,
    **weighting: Unpack[Weighting],
) -> Tensor:
    """Each sample's own `v` among those of its run. One whose id is `absent` takes no part."""
    samples, order = len(places), places.argsort()
    size = min(group, samples)

    def in_runs(x: Tensor) -> Tensor:
        """Sorted by place, a micro-batch is whole runs end to end. The last is padded."""
        padded = functional.pad(x.index_select(0, order), (0, 0, 0, -samples % size))
        return padded.view(-1, size, x.shape[1])

    queries = functional.normalize(u, eps=_EPS) / temperature
    logits = in_runs(queries) @ in_runs(functional.normalize(v, eps=_EPS)).mT
    if log_q is not None:
        logits = logits - in_runs(log_q).mT
    present = torch.ones_like(places, dtype=torch.bool) if absent is None else ~absent
    meets = (takes_part := in_runs(present.unsqueeze(1))) & takes_part.mT
    if ids is not None:
        meets &= (run_ids := in_runs(ids.unsqueeze(1))) != run_ids.mT
    meets |= torch.eye(size, dtype=torch.bool, device=places.device)
    terms = -logits.where(meets, -math.inf).log_softmax(2).diagonal(dim1=1, dim2=2)
    return total(terms.reshape(-1, 1).index_select(0, order.argsort()), **weighting)


def _elementwise(
    loss: Callable[..., Tensor], values: Tensor, targets: Tensor, weighting: Weighting
) -> Tensor:
    if not weighting:
        return _over_width(loss(values, targets, reduction="sum"), values.shape[1])
    mask = weighting.get("mask")
    return total(loss(_kept(values, mask), _kept(targets, mask), reduction="none"), **weighting)


def _over_width(total: Tensor, width: int) -> Tensor:
    """Dividing by 1 would cost a launch in each pass."""
    return total if width == 1 else total / width


def _kept(x: Tensor, mask: Tensor | None) -> Tensor:
    """Selects, where multiplying would let a masked infinity or NaN into the sum or a gradient."""
    return x if mask is None else x.masked_fill(mask == 0, 0)
