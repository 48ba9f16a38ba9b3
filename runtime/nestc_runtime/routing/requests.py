"""What ranks ask of the owners of rows: first how many vectors, and then which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.indexing.backend import Distinct, IndexBackend
from nestc_runtime.core.jagged import Jagged, cumulative
from nestc_runtime.distributed.network import Network
from nestc_runtime.routing.vectors import Wanted

EARLY, FIRST = 0, 1
"""The parts of a batch's exchanges: the early rows, each micro-batch's, and the late gradients."""


class Counts(NamedTuple):
    """Of one group's requests, for each peer."""

    first: Ints  # [ranks, micro-batches]: the vectors that each micro-batch is the first to use,
    last: Ints  # and the last
    rows: Ints  # [ranks]: the rows in them

    @classmethod
    def of(cls, columns: Ints, wanted: Wanted) -> "Counts":
        """From a rank's `Wanted.counts`, or the same columns of all ranks' to one owner."""
        parts = len(wanted.bags.sizes)
        first = columns[:, :parts]
        last = first if wanted.last is None else columns[:, parts : 2 * parts]
        return cls(first, last, columns[:, -1] if isinstance(wanted.rows, Jagged) else first.sum(1))

    @property
    def vectors(self) -> Ints:
        vectors: Ints = self.first.sum(1)
        return vectors


class Parts(NamedTuple):
    """The part in which each of some vectors travels."""

    numbers: Tensor | None  # None if they all travel in `FIRST`
    by_micro_batch: Ints  # [ranks, micro-batches]: how many, before any went early or late
    early: Ints | int = 0
    late: Ints | int = 0

    @property
    def counts(self) -> Ints:
        """`[parts, ranks]`."""
        counts = np.empty((self.by_micro_batch.shape[1] + 2, len(self.by_micro_batch)), np.int64)
        counts[EARLY], counts[FIRST:-1], counts[-1] = self.early, self.by_micro_batch.T, self.late
        counts[FIRST] -= self.early
        counts[-2] -= self.late
        return counts


class Requests(NamedTuple):
    """Vectors that one rank wants of others, or others of it, in the order of those peers."""

    rows: Parts
    gradients: Parts


@dataclass(frozen=True)
class Asked:
    """What all ranks want of this one, in one group."""

    requests: Requests
    rows: Tensor
    starts: Tensor | None  # of each sum's rows, if the group sends sums
    distinct: Distinct  # those rows, and any that only the group's other replicas were asked for
    places: Tensor  # of each of `rows` among them
    is_union: bool = False  # whether other replicas were heard


def exchange_requests(
    wanted: Mapping[int, Wanted],
    sent: Mapping[int, Counts],
    received: Mapping[int, Counts],
    exchange: "ColumnExchange",
    backend: IndexBackend,
) -> tuple[dict[int, Requests], dict[int, Asked]]:
    """One collective for all groups. Gives this rank's own requests, and those made of it."""
    own, columns = {}, []
    for group, each in wanted.items():
        out, back, count = sent[group], received[group], int(sent[group].vectors.sum())
        last = None if each.last is None else each.last[:count]
        own[group] = _requests(out, last, backend)
        sums = each.rows if isinstance(each.rows, Jagged) else None
        rows = each.rows[:count] if isinstance(each.rows, Tensor) else each.rows.values
        columns.append(Column(rows, out.rows, back.rows))
        for extra in (sums and sums.lengths[:count], last):
            columns += [] if extra is None else [Column(extra, out.vectors, back.vectors)]
    arrived, asked = iter(exchange(columns)), {}
    for group, each in wanted.items():
        rows = next(arrived)
        starts = cumulative(next(arrived)) if isinstance(each.rows, Jagged) else None
        requests = _requests(received[group], None if each.last is None else next(arrived), backend)
        distinct = backend.distinct(rows)
        asked[group] = Asked(requests, rows, starts, distinct, distinct.inverse)
    return own, asked


def _requests(counts: Counts, last: Tensor | None, backend: IndexBackend) -> Requests:
    """Each peer's requests are in order of first use, so the counts tell that."""
    by_first = Parts(None, counts.first)
    if last is None:
        return Requests(by_first, by_first)
    (edges,) = backend.upload([torch.from_numpy(starts_of(counts.first.ravel()))])
    first = backend.segment_ids(edges, len(last)) % counts.first.shape[1] + FIRST
    return Requests(by_first._replace(numbers=first), Parts(last + FIRST, counts.last))


class Column(NamedTuple):
    """Integers in the order of the peers that they go to."""

    values: Tensor
    sent: Ints  # how many each peer gets,
    received: Ints  # and sends


@dataclass(frozen=True)
class ColumnExchange:
    """An all-to-all of several columns at once."""

    network: Network
    dtype: torch.dtype  # on the wire
    among: range  # the only ranks that send or receive any

    def __call__(self, columns: Sequence[Column]) -> list[Tensor]:
        if self.network.size == 1 or not columns:
            return [column.values for column in columns]
        pieces = (column.values.split_with_sizes(column.sent.tolist()) for column in columns)
        send = _joined([x for by_peer in zip(*pieces, strict=True) for x in by_peer], self.dtype)
        sent, received = (np.stack(x, 1) for x in list(zip(*columns, strict=True))[1:])
        receive = send.new_empty(int(received.sum()))
        sizes = sent.sum(1).tolist(), received.sum(1).tolist()
        self.network.exchange(send, sizes[0], receive, sizes[1], self.among)
        whole = receive if receive.is_cpu else receive.long()  # one launch for all the columns
        arrived, count = whole.split_with_sizes(received.ravel().tolist()), len(columns)
        return [_joined(arrived[place::count], torch.int64) for place in range(count)]


def _joined(pieces: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The host converts while it copies. On a device that would take a launch for each piece."""
    if not pieces[0].is_cpu:
        return torch.cat(list(pieces)).to(dtype)
    kind = np.int32 if dtype == torch.int32 else np.int64
    return torch.from_numpy(np.concatenate([x.numpy() for x in pieces], dtype=kind))
