"""Tables that several ranks hold. Every copy makes the same update, from the same sums.

Twins, the holders of one set of rows, agree on the rows that any of them was asked for, in one
order. Their gradients then lie alike in every twin's `merged` buffer, and add up as one vector.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from nestc_runtime.batches.lists import Lists
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.keys import KeySet, deduplicate
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.requests import ALIGNMENT, Requests


def announcements(asked: Requests, placement: Placement) -> Requests:
    """For each twin, the distinct rows of each copied group that this rank was asked for."""
    parts = []
    for group in placement.copied:
        twins = np.array(placement.twins(group))
        rows = deduplicate(asked.rows_of(group))[0].keys
        lists = Lists(np.tile(rows, len(twins)), np.full_like(twins, len(rows)))
        no_part = np.zeros_like(twins)
        parts.append(Requests(twins, np.full_like(twins, group), no_part, no_part, lists))
    return Requests.joined(parts)


def unions_of(announced: Requests, placement: Placement) -> dict[int, KeySet]:
    """All twins hear the same lists in rank order, and so number the rows alike."""
    unions = {group: deduplicate(announced.rows_of(group))[0] for group in placement.copied}
    return {group: rows for group, rows in unions.items() if len(rows.keys)}


@dataclass(frozen=True)
class Merges:
    """Where gradients lie in `merged`: one stretch, and so one sum, for each set of twins."""

    stretches: Mapping[range, slice]  # by twins, among whom it divides evenly
    offsets: Mapping[int, range]  # by group: each row's

    @classmethod
    def of(cls, unions: Mapping[int, KeySet], placement: Placement) -> Self:
        stretches, offsets, end = {}, {}, 0
        for twins in dict.fromkeys(map(placement.twins, placement.copied)):
            start = end
            for group, rows in unions.items():
                if placement.twins(group) == twins:
                    dim = placement.groups[group].dim
                    offsets[group] = range(end, end + len(rows.keys) * dim, dim)
                    end = offsets[group].stop + -offsets[group].stop % ALIGNMENT
            end += -(end - start) % (ALIGNMENT * len(twins))
            stretches[twins] = slice(start, end)
        return cls(stretches, offsets)

    @property
    def size(self) -> int:
        return max((int(stretch.stop) for stretch in self.stretches.values()), default=0)

    def gradients(self, group: int) -> Segments | None:
        if (rows := self.offsets.get(group)) is None:
            return None
        return Segments(torch.arange(rows.start, rows.stop, rows.step), torch.arange(len(rows) + 1))
