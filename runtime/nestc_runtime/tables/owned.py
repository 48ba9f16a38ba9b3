"""One batch as the owner of its rows sees it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.arrays import Ints
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.keys import KeySet, collect, deduplicate
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.requests import Layout, Requests


@dataclass(frozen=True)
class OwnedGroup:
    """The distinct rows that any rank wants of one group. A cache holds them in this order."""

    rows: KeySet
    places: Tensor  # where each lies during the window: in the cache, or in a resident table
    sends: Sequence[tuple[Tensor, Tensor]]  # by micro-batch: places, and offsets in `outbox`
    arrivals: Segments  # each row's gradients in `inbox`, in rank order


@dataclass(frozen=True)
class Owned:
    groups: Mapping[int, OwnedGroup]  # only those that the batch uses
    outbox: Layout
    inbox: Layout

    @classmethod
    def of(
        cls, requests: Requests, placement: Placement, micro_batches: int, resident: Container[int]
    ) -> Self:
        outbox, inbox = requests.layouts(placement, micro_batches)
        everything = np.arange(len(requests.rows))
        groups = {}
        for group, members in enumerate(
            _pieces(requests.groups, everything, len(placement.widths))
        ):
            if len(members):
                rows, places = deduplicate(requests.rows[members])
                parts = _pieces(requests.first[members], np.arange(len(members)), micro_batches)
                held = rows.keys if group in resident else np.arange(len(rows.keys))
                sends = [
                    _tensors(held[places[part]], outbox.offsets[members[part]]) for part in parts
                ]
                arrivals = collect(places, inbox.offsets[members], len(rows.keys))
                groups[group] = OwnedGroup(
                    rows, torch.from_numpy(held), sends, Segments(*_tensors(*arrivals))
                )
        return cls(groups, outbox, inbox)


def _pieces(labels: Ints, items: Ints, label_count: int) -> list[Ints]:
    collected, starts = collect(labels, items, label_count)
    return [collected[first:stop] for first, stop in pairwise(starts)]


def _tensors(first: Ints, second: Ints) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(first), torch.from_numpy(second)
