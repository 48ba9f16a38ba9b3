"""Batch normalization within fixed runs of samples, which no schedule splits."""

from functools import cache

import torch
from torch import Tensor, nn

from ..._runtime.dense.graph import MicroBatch, Statistical
from ..._runtime.dense.lists import Lists
from ..._runtime.dense.precision import in_float32

# A variance taken from float32 sums of x and x² cancels to noise when the mean is large. So each
# sum travels as fixed-point digits, small whole numbers that float32 adds exactly, up to 2**14
# micro-batches and ranks.
_BASE = 2.0**10
_DIGITS = 16
_FRACTION_DIGITS = 6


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
        self.statistics_size = (1 + 2 * width) * _DIGITS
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
            batch.statistics[self].add_(_to_digits(_moments(x.detach())))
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
        count, total, squares = _from_digits(totals).split([1, width, width])
        mean = total / count
        variance = (squares - total * mean).clamp(min=0) / (count - 1)
        self._move(self.running_mean, mean, count > 0)
        self._move(self.running_var, variance, count > 1)
        self.num_batches_tracked += count[0] > 0

    def _move(self, running: Tensor, value: Tensor, defined: Tensor) -> None:
        running.lerp_(torch.where(defined, value.to(running.dtype), running), self.momentum)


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
    """The count, then each column's sum, then each column's sum of squares."""
    wide = x.double()
    return torch.cat([wide.new_full((1,), len(x)), wide.sum(0), wide.square().sum(0)])


@cache
def _units(device: torch.device) -> Tensor:
    """Kept, since copying them to a device waits for it."""
    powers = range(-_FRACTION_DIGITS, _DIGITS - _FRACTION_DIGITS)
    return torch.tensor([[_BASE**power] for power in powers], dtype=torch.float64, device=device)


def _to_digits(values: Tensor) -> Tensor:
    digits = (values / _units(values.device)).trunc_()
    digits[:-1].fmod_(_BASE)
    return digits.flatten().float()


def _from_digits(digits: Tensor) -> Tensor:
    return (digits.view(_DIGITS, -1).double() * _units(digits.device)).sum(0)
