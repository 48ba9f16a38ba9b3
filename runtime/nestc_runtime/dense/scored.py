"""What a metric keeps of a micro-batch."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from nestc_runtime.dense.lists import Lists


class Scored(NamedTuple):
    """The samples or tokens that count in a metric. The first packages give only two fields."""

    values: Tensor  # [n, width]: logits, predictions, or what is averaged
    labels: Tensor | None = None  # [n, width]
    weights: Tensor | None = None  # [n, 1]
    groups: Tensor | None = None  # [n]: the ids of `by`
    places: Tensor | None = None  # [n]: the sample's place in the global batch

    @classmethod
    def of(
        cls,
        places: Tensor,
        values: Tensor,
        labels: Tensor | None = None,
        *,
        lists: Lists | None = None,
        sample_weight: Tensor | None = None,
        mask: Tensor | None = None,
        by: Tensor | None = None,
        absent: Tensor | None = None,
    ) -> Self:
        """`absent` marks the samples that have no id for `by`.

        It and `places` are by sample. With `lists`, the others have a row for each token.
        """
        kept = torch.ones_like(places, dtype=torch.bool) if absent is None else ~absent
        if lists is not None:
            places, kept = places[lists.owners], kept[lists.owners]
        if mask is not None:
            kept &= mask[:, 0] != 0
        columns = labels, sample_weight, by, places
        return cls(values[kept], *(None if x is None else x[kept] for x in columns))
