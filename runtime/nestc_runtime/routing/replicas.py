"""Tables that several ranks hold. Every replica makes the same update, from the same sums.

The holders of one set of rows agree on the rows that any of them was asked for, in one order. Their
gradients then lie alike in each one's `merged` buffer, and add up as one vector.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nestc_runtime.core.indexing.backend import IndexBackend
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.routing.layouts import ALIGNMENT
from nestc_runtime.routing.requests import Asked, Column, ColumnExchange
from nestc_runtime.tables.placement import Placement


def with_unions(
    asked: Mapping[int, Asked],
    placement: Placement,
    exchange: ColumnExchange,
    backend: IndexBackend,
) -> dict[int, Asked]:
    """Two collectives, and waits for the device: the sums that follow need the unions' sizes.

    All replicas hear the same lists in rank order, and so number the rows alike.
    """
    own = {g: asked[g].distinct.unpadded().keys for g in placement.copied if g in asked}
    if not own:
        return dict(asked)
    among = max(map(placement.replica_ranks, own), key=len)  # all ranks, if one is replicated
    exchange, peers = replace(exchange, among=among), slice(among.start, among.stop, among.step)
    sent, received = np.zeros((2, placement.ranks, len(own)), np.int64)
    ones = np.bincount(among, minlength=placement.ranks)
    for place, (group, rows) in enumerate(own.items()):
        sent[placement.replica_ranks(group), place] = len(rows)
    received[peers] = exchange.network.exchanged(sent[peers], ones, ones, among)
    tiled = (rows.repeat(len(placement.replica_ranks(group))) for group, rows in own.items())
    heard = exchange(list(map(Column, tiled, sent.T, received.T)))
    unions = {g: backend.distinct(rows).unpadded() for g, rows in zip(own, heard, strict=True)}
    return dict(asked) | {
        group: replace(asked[group], distinct=x, places=x.find(asked[group].rows), is_union=True)
        for group, x in unions.items()
    }


@dataclass(frozen=True)
class Merges:
    """Where gradients lie in `merged`: one stretch, and so one sum, for each set of replicas."""

    stretches: Mapping[range, slice]  # by the ranks among which it divides evenly
    offsets: Mapping[int, range]  # by group: each row's

    @classmethod
    def of(cls, asked: Mapping[int, Asked], placement: Placement) -> Self:
        stretches, offsets, end = {}, {}, 0
        for replica_ranks in dict.fromkeys(map(placement.replica_ranks, placement.copied)):
            start = end
            for group, each in asked.items():
                if each.is_union and placement.replica_ranks(group) == replica_ranks:
                    dim = placement.groups[group].dim
                    offsets[group] = range(end, end + len(each.distinct.keys) * dim, dim)
                    end = offsets[group].stop + -offsets[group].stop % ALIGNMENT
            end += -(end - start) % (ALIGNMENT * len(replica_ranks))
            stretches[replica_ranks] = slice(start, end)
        return cls(stretches, offsets)

    @property
    def size(self) -> int:
        return max((int(stretch.stop) for stretch in self.stretches.values()), default=0)

    def gradients(self, group: int, backend: IndexBackend) -> Jagged | None:
        if (rows := self.offsets.get(group)) is None:
            return None
        return Jagged(
            backend.arange(len(rows)) * rows.step + rows.start, backend.arange(len(rows) + 1)
        )
