"""Batch normalization within fixed runs of samples, which no schedule splits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nestc_runtime.dense.exact_sums import DIGITS, product, to_digits, to_terms
from nestc_runtime.dense.graph import MicroBatch, Statistical
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.precision import in_float32


class BatchNorm(Statistical):
    """As `torch.nn.BatchNorm1d` on each run of `group` consecutive samples of the global batch."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, width: int, group: int, eps: float, momentum: float) -> None:
        super().__init__()
        self.group = group
        self.eps = eps
        self.momentum = momentum
        self.statistics_size = (1 + 2 * width) * DIGITS
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, group={self.group}"

    @in_float32
    def forward(self, x: Tensor, batch: MicroBatch, lists: Lists | None = None) -> Tensor:
        if self.training:
            batch.statistics[self].add_(_moments(x.detach()))
            runs = _Runs(batch.places, self.group, lists)
            centred = x - runs.spread(runs.mean(x))
            scale = runs.spread(self.weight * (runs.mean(centred.square()) + self.eps).rsqrt())
        else:
            centred = x - self.running_mean
            scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul(self.bias, centred, scale)

    def commit(self, totals: Tensor) -> None:
        """A step with no item has no mean, and one with a single item no variance, to move to."""
        width = len(self.weight)
        counts, total, squares = to_terms(totals.view(DIGITS, -1)).split([1, width, width], 1)
        count = counts.sum(0)
        mean = total.sum(0) / count
        # With rest = total - count * mean: Σ(x - mean)² = squares - mean * (total + rest).
        rest = to_terms(to_digits(torch.cat([total, product(counts, -mean)])))
        distances = to_digits(torch.cat([squares, product(torch.cat([total, rest]), -mean)]))
        spread = to_terms(distances).sum(0) - rest.sum(0).square() / count
        variance = spread.clamp(min=0) / (count - 1)
        self._move(self.running_mean, mean, count > 0)
        self._move(self.running_var, variance, count > 1)
        self.num_batches_tracked += count[0] > 0

    def _move(self, running: Tensor, value: Tensor, defined: Tensor) -> None:
        running.lerp_(torch.where(defined, value, running), self.momentum)


class _Runs:
    """Sorted by place, a micro-batch is whole runs end to end, and only the last may be short."""

    def __init__(self, places: Tensor, group: int, lists: Lists | None) -> None:
        samples = len(places)
        firsts = torch.arange(0, samples, group, device=places.device)
        self._runs = Lists((samples - firsts).clamp(max=group), tokens=samples)
        self._order = places.argsort()
        self._ranks = self._order.argsort()
        self._lists = lists
        items = torch.ones_like(places) if lists is None else lists.lengths
        self._counts = self._over_samples(items.float().unsqueeze(1)).clamp(min=1)

    def mean(self, x: Tensor) -> Tensor:
        return self._over_samples(x if self._lists is None else self._lists.sum(x)) / self._counts

    def spread(self, x: Tensor) -> Tensor:
        by_sample = self._runs.spread(x).index_select(0, self._ranks)
        return by_sample if self._lists is None else self._lists.spread(by_sample)

    def _over_samples(self, x: Tensor) -> Tensor:
        return self._runs.sum(x.index_select(0, self._order))


def _moments(x: Tensor) -> Tensor:
    """The digits of the count, then of each column's sum, then of each column's sum of squares.

    A variance taken from rounded sums of x and x² cancels to noise when the mean is large. So
    only the small distances from the mean are added in float32, and the rest is exact.
    """
    count = x.new_full((1, 1), len(x))
    mean = x.sum(0) / count[0].clamp(min=1)
    centred = x - mean
    rest, bulk = centred.sum(0, keepdim=True), product(count, mean)
    total = torch.cat([bulk, rest])
    squares = product(torch.cat([bulk, 2 * rest]), mean)
    squares = torch.cat([squares, centred.square().sum(0, keepdim=True)])
    padded = [
        functional.pad(terms, (0, 0, 0, len(squares) - len(terms))) for terms in (count, total)
    ]
    return to_digits(torch.cat([*padded, squares], 1)).flatten()
