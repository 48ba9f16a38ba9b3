"""Tables that several ranks hold. Every copy makes the same update, from the same sums.

Twins, the holders of one set of rows, agree on the rows that any of them was asked for, in one
order. Their gradients then lie alike in every twin's `merged` buffer, and add up as one vector.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.keys import KeySet, deduplicate
from nestc_runtime.routing.requests import ALIGNMENT, Requests
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.placement import Placement


def announcements(asked: Requests, placement: Placement) -> Requests:
    """For each twin, the distinct rows of each copied group that this rank was asked for."""
    parts = []
    for group in placement.copied:
        replica_ranks = np.array(placement.replica_ranks(group))
        rows = deduplicate(asked.rows_of(group))[0].keys
        lists = Lists(np.tile(rows, len(replica_ranks)), np.full_like(replica_ranks, len(rows)))
        no_part = np.zeros_like(replica_ranks)
        parts.append(
            Requests(replica_ranks, np.full_like(replica_ranks, group), no_part, no_part, lists)
        )
    return Requests.joined(parts)


def unions_of(announced: Requests, placement: Placement) -> dict[int, KeySet]:
    """All replica_ranks hear the same lists in rank order, and so number the rows alike."""
    unions = {group: deduplicate(announced.rows_of(group))[0] for group in placement.copied}
    return {group: rows for group, rows in unions.items() if len(rows.keys)}


@dataclass(frozen=True)
class Merges:
    """Where gradients lie in `merged`: one stretch, and so one sum, for each set of replicas."""

    stretches: Mapping[range, slice]  # by replica_ranks, among whom it divides evenly
    offsets: Mapping[int, range]  # by group: each row's

    @classmethod
    def of(cls, unions: Mapping[int, KeySet], placement: Placement) -> Self:
        stretches, offsets, end = {}, {}, 0
        for replica_ranks in dict.fromkeys(map(placement.replica_ranks, placement.copied)):
            start = end
            for group, rows in unions.items():
                if placement.replica_ranks(group) == replica_ranks:
                    dim = placement.groups[group].dim
                    offsets[group] = range(end, end + len(rows.keys) * dim, dim)
                    end = offsets[group].stop + -offsets[group].stop % ALIGNMENT
            end += -(end - start) % (ALIGNMENT * len(replica_ranks))
            stretches[replica_ranks] = slice(start, end)
        return cls(stretches, offsets)

    @property
    def size(self) -> int:
        return max((int(stretch.stop) for stretch in self.stretches.values()), default=0)

    def gradients(self, group: int) -> Segments | None:
        if (rows := self.offsets.get(group)) is None:
            return None
        return Segments(torch.arange(rows.start, rows.stop, rows.step), torch.arange(len(rows) + 1))
