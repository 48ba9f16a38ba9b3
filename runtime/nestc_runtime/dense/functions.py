"""Functions of the language that are not quite one call of torch."""

import torch
from torch import Tensor

from nestc_runtime.dense.graph import MicroBatch


def constant(batch: MicroBatch, value: float) -> Tensor:
    return batch.places.new_full((batch.places.shape[0], 1), value, dtype=torch.float32)


def indicator(holds: Tensor) -> Tensor:
    """A comparison's result as a vector of zeros and ones. That of ids has no width yet."""
    return (holds if holds.ndim == 2 else holds.unsqueeze(1)).float()


def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """Two numbers would give torch's default type, or integers, so one is made a float32."""
    if not isinstance(a, Tensor):
        a = torch.full_like(condition, a, dtype=torch.float32)
    return torch.where(condition != 0, a, b)
