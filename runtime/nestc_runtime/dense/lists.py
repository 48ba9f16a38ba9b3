"""Operations on jagged lists, whose tokens lie end to end as `[tokens, width]` with no padding.

Summing and spreading are each other's gradient. Neither uses atomic additions, so both give the
same bits on every run.

Dynamo breaks its graph at a cached property, and warns if a tensor's method is waiting for that
property as an argument. So torch's functions are called there instead.

Under `torch.export` the number of tokens is a symbol, on which no branch may depend.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.dense.compiling import is_exporting
from nestc_runtime.dense.precision import in_float32


class Lengths(NamedTuple):
    """The lengths of some lists, and the host's copy, which is read with no wait for a device."""

    on_device: Tensor
    on_host: Tensor


class Lists:
    """Which tokens belong to which sample, once each list has lost `dropped` of them.

    `tokens` is their total, if it is at hand.
    """

    def __init__(
        self, lengths: Tensor | Lengths, dropped: int = 0, tokens: int | None = None
    ) -> None:
        given, self._on_host = lengths if isinstance(lengths, Lengths) else (lengths, lengths)
        self.lengths = (given - dropped).clamp_(min=0) if dropped else given
        self._dropped, self._tokens = dropped, tokens
        self.on_cpu, self._on_cuda = given.is_cpu, given.is_cuda

    @cached_property
    def host_lengths(self) -> Tensor:
        """This waits for the device unless `Lengths` were given."""
        return (self._on_host.cpu() - self._dropped).clamp_(min=0)

    @cached_property
    def tokens(self) -> int:
        return cast(int, self.host_lengths.sum().item()) if self._tokens is None else self._tokens

    @cached_property
    def starts(self) -> Tensor:
        """Each sample's first token."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owners(self) -> Tensor:
        """Each token's sample."""
        return torch.repeat_interleave(self.lengths, output_size=self.tokens)

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position in its list."""
        return self._numbers - self.starts[self.owners]

    @cached_property
    def divisors(self) -> Tensor:
        """`[samples, 1]`: what turns each sum into a mean, which is zero for an empty list."""
        return self.lengths.clamp(min=1).unsqueeze(1)

    @cached_property
    def float_lengths(self) -> Tensor:
        """`[samples, 1]`."""
        return self.lengths.float().unsqueeze(1)

    @cached_property
    def empty(self) -> Tensor:
        return self.lengths == 0

    @in_float32
    def spread(self, vectors: Tensor) -> Tensor:
        """Repeats each sample's vector for each of its tokens."""
        spread: Tensor = _Spread.apply(vectors, self)  # type: ignore[no-untyped-call]
        return spread

    @in_float32
    def sum(self, values: Tensor) -> Tensor:
        if is_exporting():  # in ONNX, `embedding_bag` is a loop over the samples
            return self._reduced(values, 0, "sum")
        sums: Tensor = _Sum.apply(values, self)  # type: ignore[no-untyped-call]
        return sums

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.divisors

    @in_float32
    def max(self, values: Tensor) -> Tensor:
        """Tokens that tie share the gradient evenly, as in `torch.amax`."""
        largest = self._reduced(values, -math.inf, "amax")
        return torch.masked_fill(largest, self.empty.unsqueeze(1), 0)

    @in_float32
    def softmax(self, values: Tensor) -> Tensor:
        """Over each list's tokens, column by column."""
        powers = (values - self.spread(self.max(values.detach()))).exp()
        return powers / self.spread(self.sum(powers))

    def last(self, values: Tensor) -> Tensor:
        if is_exporting():
            values = functional.pad(values, (0, 0, 0, 1))  # so that there is a row to read
        elif not len(values):
            return self.sum(values)
        lasts = torch.index_select(values, 0, (self.starts + self.lengths - 1).clamp_(min=0))
        return torch.masked_fill(lasts, self.empty.unsqueeze(1), 0)

    def drop_first(self, values: Tensor, shorter: "Lists") -> Tensor:
        return torch.index_select(values, 0, self._heads(shorter) + 1)

    def drop_last(self, values: Tensor, shorter: "Lists") -> Tensor:
        return torch.index_select(values, 0, self._heads(shorter))

    @cached_property
    def _numbers(self) -> Tensor:
        return torch.arange(self.tokens, device=self.lengths.device)

    def _reduced(self, values: Tensor, start: float, reduction: str) -> Tensor:
        results = values.new_full((self.lengths.shape[0], values.shape[1]), start)
        return results.scatter_reduce(
            0, self.owners.unsqueeze(1).expand_as(values), values, reduction
        )

    def _heads(self, shorter: "Lists") -> Tensor:
        """The tokens that remain when each list is cut to the shorter one's length."""
        return self.starts[shorter.owners] + shorter.positions


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, lists: Lists) -> Tensor:
        ctx.lists = lists
        if not (lists.on_cpu or lists._on_cuda):  # Ascend has no `embedding_bag`
            sums = values.new_zeros(len(lists.lengths), values.shape[1])
            return torch.index_put_(sums, (lists.owners,), values, accumulate=True)
        # Detached and contiguous, or embedding_bag leaves its fast path.
        rows = values.detach().contiguous()
        return functional.embedding_bag(lists._numbers, rows, lists.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.lists.spread(gradient), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, lists: Lists) -> Tensor:
        ctx.lists = lists
        return torch.index_select(vectors.contiguous(), 0, lists.owners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.lists.sum(gradient), None
