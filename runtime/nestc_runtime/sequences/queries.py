"""What a ranking metric keeps of a micro-batch."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Queries(NamedTuple):
    """Samples that have a target."""

    vectors: Tensor
    target_rows: Tensor
    targets: Tensor
    excluded: Tensor  # each one's ids, end to end
    excluded_lengths: Tensor

    @classmethod
    def of(
        cls,
        vectors: Tensor,
        target: tuple[Tensor, Tensor],
        absent: Tensor | None = None,
        exclude: tuple[Tensor, Tensor] | None = None,
    ) -> Self:
        """`target` is rows and ids, and `exclude` ids and lengths. `absent` samples are skipped."""
        rows, ids = target
        excluded, lengths = exclude or (ids[:0], torch.zeros_like(ids))
        kept = torch.ones_like(ids, dtype=torch.bool) if absent is None else ~absent
        excluded = excluded[kept.repeat_interleave(lengths)]
        return cls(vectors[kept], rows[kept], ids[kept], excluded, lengths[kept])

    def same_as(self, other: "Queries") -> bool:
        return all(map(torch.equal, self, other))
