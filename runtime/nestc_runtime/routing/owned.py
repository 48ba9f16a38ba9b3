"""One batch as the owner of its rows sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Lists
from nestc_runtime.core.keys import KeySet, counting_sort, deduplicate
from nestc_runtime.plan import Keys
from nestc_runtime.routing.replicas import Merges
from nestc_runtime.routing.requests import EARLY, Layout, Requests
from nestc_runtime.tables.kernels import Segments
from nestc_runtime.tables.placement import Placement


class Send(NamedTuple):
    """One part's vectors."""

    places: Tensor | Segments  # a row for each or, if the group sends sums, a list of rows
    offsets: Tensor  # in `outbox`


class Gradients(NamedTuple):
    """Some rows, and what each must add up."""

    places: Tensor  # where each lies during the window: in the cache, or in a resident table
    arrivals: Segments  # its gradients in `inbox`
    merged: Segments | None  # if the group has other copies: its one gradient in `merged`

    def of(self, rows: Ints) -> "Gradients":
        def taken(all_rows: Segments) -> Segments:
            lists = Lists(all_rows.items.numpy(), np.diff(all_rows.starts.numpy())).take(rows)
            return _segments(lists.values, lists.starts)

        places = torch.from_numpy(self.places.numpy()[rows])
        return Gradients(places, taken(self.arrivals), self.merged and taken(self.merged))


@dataclass(frozen=True)
class OwnedGroup:
    """The distinct rows that any rank wants of one group. A cache holds them in this order."""

    rows: KeySet
    sends: Mapping[int, Send]  # by part
    gradients: Gradients
    shares: Mapping[Keys, Gradients] = field(default_factory=dict)  # by an update's condition
    elsewhere: Mapping[int, Ints] = field(default_factory=dict)
    """By other batch that the plan asks about: each row's place in it, if it has one."""


class Side(NamedTuple):
    """A buffer of the rank that asks. Only owners can say in which part a vector lies."""

    layout: Layout
    offsets: Tensor  # the layout's, for kernels

    @classmethod
    def of(cls, layout: Layout) -> "Side":
        return cls(layout, torch.from_numpy(layout.offsets))


@dataclass(frozen=True)
class Owned:
    groups: Mapping[int, OwnedGroup]  # only those that the batch uses
    outbox: Layout
    inbox: Layout
    merges: Merges
    rows: Side
    grads: Side

    @classmethod
    def of(
        cls,
        own: Requests,
        asked: Requests,
        unions: Mapping[int, KeySet],
        placement: Placement,
        micro_batches: int,
    ) -> Self:
        """`unions` holds the rows that any copy uses, of each group that has several."""
        outbox = asked.rows_layout(placement, micro_batches)
        inbox = asked.gradients_layout(placement, micro_batches)
        merges = Merges.of(unions, placement)
        parts = micro_batches - EARLY
        pieces = asked.groups * parts + asked.first - EARLY
        order, starts = counting_sort(pieces, np.arange(len(pieces)), len(placement.groups) * parts)
        groups = {}
        for group in range(len(placement.groups)):
            cuts = starts[group * parts : (group + 1) * parts + 1]
            members = order[cuts[0] : cuts[-1]]
            if not (len(members) or group in unions):
                continue
            rows, lists = _number(asked.rows.take(members), unions.get(group))
            held, sends = _sends(
                rows, lists, outbox.offsets[members], cuts - cuts[0], group, placement
            )
            gradients = np.repeat(inbox.offsets[members], lists.lengths)
            arrivals = _segments(*counting_sort(lists.values, gradients, len(rows.keys)))
            sums = Gradients(held, arrivals, merges.gradients(group))
            groups[group] = OwnedGroup(rows, sends, sums)
        landing = Side.of(own.rows_layout(placement, micro_batches))
        leaving = Side.of(own.gradients_layout(placement, micro_batches))
        return cls(groups, outbox, inbox, merges, landing, leaving)


def _number(lists: Lists, union: KeySet | None) -> tuple[KeySet, Lists]:
    """The distinct rows, and the lists as places among them."""
    rows, places = deduplicate(lists.values) if union is None else (union, union.find(lists.values))
    return rows, Lists(places, lists.lengths)


def _sends(
    rows: KeySet, lists: Lists, offsets: Ints, cuts: Ints, group: int, placement: Placement
) -> tuple[Tensor, dict[int, Send]]:
    shape, held = placement.groups[group], np.arange(len(rows.keys))
    if shape.store == "device":
        held, lists = rows.keys, Lists(rows.keys[lists.values], lists.lengths)
    sends = {}
    for part, (first, stop) in enumerate(pairwise(cuts), EARLY):
        if first < stop:
            some = lists.between(first, stop)
            sums = shape.send == "sums"
            places = _segments(some.values, some.starts) if sums else torch.from_numpy(some.values)
            sends[part] = Send(places, torch.from_numpy(offsets[first:stop]))
    return torch.from_numpy(held), sends


def _segments(items: Ints, starts: Ints) -> Segments:
    return Segments(torch.from_numpy(items), torch.from_numpy(starts))
