"""Owners tell the ranks that ask which rows will come early, and which gradients may go late.

Only the first micro-batch's rows and the last one's gradients would be exposed, so only those move.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.indexing.backend import IndexBackend
from nestc_runtime.core.jagged import cumulative
from nestc_runtime.devices import Device
from nestc_runtime.plan import Keys
from nestc_runtime.routing.requests import (
    EARLY,
    FIRST,
    Asked,
    Column,
    ColumnExchange,
    Parts,
    Requests,
)

_GOES_EARLY, _GOES_LATE = 1, 2
Meets = Callable[[Keys, int, Tensor], Tensor]
"""Whether each of some rows of a group meets a condition on other batches."""


@dataclass(frozen=True)
class Moved:
    """Requests whose vectors have changed parts, though their counts have not yet."""

    requests: Requests
    moved: Callable[[], Sequence[Tensor]]  # by peer: how many rows go early, and gradients late

    @classmethod
    def of(cls, requests: Requests, moves: Tensor, device: Device) -> Self:
        rows, gradients = requests
        (peers,) = device.indexing.upload([torch.from_numpy(starts_of(_by_peer(requests)))])
        early, late = moves & _GOES_EARLY > 0, moves & _GOES_LATE > 0
        changed = _sent_to(rows, early, EARLY), _sent_to(gradients, late, len(rows.counts) - 1)
        return cls(Requests(*changed), device.download([_sums(x, peers) for x in (early, late)]))

    def counted(self) -> Requests:
        """This waits for the device."""
        (rows, gradients), (early, late) = self.requests, (x.numpy() for x in self.moved())
        return Requests(rows._replace(early=early), gradients._replace(late=late))


def triage_requests(
    own: Mapping[int, Requests],
    asked: Mapping[int, Asked],
    conditions: tuple[Sequence[Keys], Sequence[Keys]],
    meets: Meets,
    exchange: ColumnExchange,
    device: Device,
) -> tuple[dict[int, Moved], dict[int, Moved]]:
    """A collective. `conditions` are those of the plan's early rows, and of its late gradients."""
    moves = {g: _moves(g, each, *conditions, meets, device.indexing) for g, each in asked.items()}
    answers = exchange(
        [Column(moves[g], _by_peer(asked[g].requests), _by_peer(own[g])) for g in own]
    )
    return (
        {g: Moved.of(own[g], x, device) for g, x in zip(own, answers, strict=True)},
        {g: Moved.of(asked[g].requests, moves[g], device) for g in asked},
    )


def _moves(
    group: int,
    asked: Asked,
    early: Sequence[Keys],
    late: Sequence[Keys],
    meets: Meets,
    backend: IndexBackend,
) -> Tensor:
    rows, gradients = asked.requests
    moves = backend.empty(int(rows.counts.sum())).zero_()
    for conditions, parts, exposed, flag in (
        (early, rows, FIRST, _GOES_EARLY),
        (late, gradients, len(rows.counts) - 2, _GOES_LATE),
    ):
        for keys in conditions:
            met = meets(keys, group, asked.rows)
            if asked.starts is not None:  # a sum moves only if all its rows may
                met = _sums(~met, asked.starts) == 0
            moves |= flag * (met if parts.numbers is None else met & (parts.numbers == exposed))
    return moves


def _sent_to(parts: Parts, moving: Tensor, part: int) -> Parts:
    staying = FIRST if parts.numbers is None else parts.numbers
    return parts._replace(numbers=torch.where(moving, part, staying))


def _by_peer(requests: Requests) -> Ints:
    counts: Ints = requests.rows.counts.sum(0)
    return counts


def _sums(flags: Tensor, starts: Tensor) -> Tensor:
    return cumulative(flags).index_select(0, starts).diff()
