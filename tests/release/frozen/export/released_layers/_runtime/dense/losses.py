"""Each loss is the sum, over samples or tokens, of an item's mean over its width.

Sums add up over micro-batches and ranks, and the runtime divides by the global count.
"""

from torch import Tensor
from torch.nn import functional


def bce(logits: Tensor, labels: Tensor) -> Tensor:
    total = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
    return total / logits.shape[1]


def mse(predictions: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(predictions, targets, reduction="sum") / predictions.shape[1]


def cross_entropy(logits: Tensor, classes: Tensor, absent: Tensor | None = None) -> Tensor:
    """A sample whose class is `absent`, being the last of an empty list, adds nothing."""
    if absent is not None:
        classes = classes.masked_fill(absent, -1)
    return functional.cross_entropy(logits, classes, ignore_index=-1, reduction="sum")
