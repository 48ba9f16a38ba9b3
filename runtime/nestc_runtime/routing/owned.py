"""What the table kernels read and write for one batch, on the owner and on the rank that asks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

from torch import Tensor

from nestc_runtime.core.arrays import starts_of
from nestc_runtime.core.indexing.backend import Distinct, IndexBackend
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.plan import Keys
from nestc_runtime.routing.layouts import Layout, Placed
from nestc_runtime.routing.replicas import Merges
from nestc_runtime.routing.requests import Asked, Counts, Requests
from nestc_runtime.routing.staging import Staged
from nestc_runtime.routing.vectors import Wanted
from nestc_runtime.tables.placement import Placement


class Send(NamedTuple):
    """One part's vectors."""

    places: Tensor | Jagged  # a row for each or, if the group sends sums, a list of rows
    offsets: Tensor  # in `outbox`


class Selection(NamedTuple):
    """The rows of a cached group that meet a condition on other batches."""

    places: Tensor  # in this batch's cache
    rows: Tensor  # in the shard


@dataclass(frozen=True)
class OwnedGroup:
    """The distinct rows that any rank wants of one group. A cache holds them in this order."""

    rows: Distinct
    places: Tensor  # where each lies during the window: in the cache, or in a resident table
    sends: Mapping[int, Send]  # by part
    arrivals: Jagged | None  # each row's gradients in `inbox`, if it has any
    merged: Jagged | None  # if the group has other replicas: each row's one gradient in `merged`
    updated: Mapping[Keys, Tensor] = field(default_factory=dict)
    """By an update's condition: `places`, with `ABSENT` for the rows that it leaves alone."""
    copied: Mapping[Keys, Selection] = field(default_factory=dict)
    """By the keys of each retrieve, sync and write-back."""
    elsewhere: Mapping[int, Tensor] = field(default_factory=dict)
    """By other batch that the plan asks about: each row's place in it, if it has one."""


class GroupUse(NamedTuple):
    """One micro-batch's lookups in one group of tables. Each is the sum of a bag of vectors."""

    lookups: Sequence[int]  # their places in `Pass.lookups`
    sizes: Sequence[int]  # how many bags each has
    bags: Jagged  # each bag's vectors, as offsets in `rows`
    uses: Jagged  # the bags that hold each vector of the batch, if it has a gradient
    vectors: Tensor  # those vectors' offsets in `grads`


@dataclass(frozen=True)
class Owned:
    groups: Mapping[int, OwnedGroup]  # only those that the batch uses
    uses: Sequence[Mapping[int, GroupUse]]  # by micro-batch
    outbox: Layout
    inbox: Layout
    rows: Layout
    grads: Layout
    merges: Merges

    @classmethod
    def of(
        cls,
        staged: Staged,
        sent: Mapping[int, Counts],
        own: Mapping[int, Requests],
        asked: Mapping[int, Asked],
        placement: Placement,
        backend: IndexBackend,
        training: bool,
    ) -> Self:
        shape, widths = (
            (len(staged.parts) + 2, placement.ranks),
            placement.gradient_widths * training,
        )

        def layouts(requests: Mapping[int, Requests]) -> tuple[Layout, Layout]:
            rows = Layout.of(
                {g: x.rows for g, x in requests.items()}, placement.widths, shape, backend
            )
            if all(x.rows is x.gradients and widths[g] for g, x in requests.items()):
                return rows, rows
            return rows, Layout.of(
                {g: x.gradients for g, x in requests.items()}, widths, shape, backend
            )

        outbox, inbox = layouts({group: each.requests for group, each in asked.items()})
        rows, grads = layouts(own)
        merges = Merges.of(asked, placement)
        groups = {
            g: _owned_group(
                each,
                placement.groups[g].is_resident,
                outbox.groups[g],
                inbox.groups.get(g),
                merges.gradients(g, backend),
                backend,
            )
            for g, each in asked.items()
            if len(each.distinct.keys)
        }
        by_group = {
            g: list(
                _uses(staged.lookups[g], x, sent[g], rows.groups[g], grads.groups.get(g), backend)
            )
            for g, x in staged.wanted.items()
        }
        uses = [{g: x[number] for g, x in by_group.items()} for number in range(len(staged.parts))]
        return cls(groups, uses, outbox, inbox, rows, grads, merges)


def _owned_group(
    asked: Asked,
    is_resident: bool,
    outbox: Placed,
    inbox: Placed | None,
    merged: Jagged | None,
    backend: IndexBackend,
) -> OwnedGroup:
    """The host must know how many rows a cache holds, so for that it waits for the device."""
    rows = asked.distinct if is_resident else asked.distinct.unpadded()
    places = rows.keys if is_resident else backend.arange(len(rows.keys))
    sends = _sends(asked.rows if is_resident else asked.places, asked.starts, outbox, backend)
    if inbox is None:
        return OwnedGroup(rows, places, sends, None, None)
    offsets = inbox.offsets
    if asked.starts is not None:  # all the rows of a sum have its gradient
        offsets = backend.repeated(offsets, asked.starts, len(asked.places))
    if asked.is_union:
        arrivals = backend.counting_sort(asked.places, len(rows.keys), offsets)
    else:
        arrivals = rows.occurrences(offsets)
    return OwnedGroup(rows, places, sends, Jagged(*arrivals), merged)


def _sends(
    places: Tensor, starts: Tensor | None, outbox: Placed, backend: IndexBackend
) -> dict[int, Send]:
    if outbox.order is not None and starts is not None:
        places, starts = Jagged(places, starts).take(outbox.order, backend, total=len(places))
    elif outbox.order is not None:
        places = places.index_select(0, outbox.order)
    return {
        part: Send(
            places[first:stop] if starts is None else Jagged(places, starts[first : stop + 1]),
            outbox.ascending[first:stop],
        )
        for part, (first, stop) in enumerate(pairwise(outbox.cuts))
        if first < stop
    }


def _uses(
    lookups: Sequence[int],
    wanted: Wanted,
    counts: Counts,
    rows: Placed,
    grads: Placed | None,
    backend: IndexBackend,
) -> Iterator[GroupUse]:
    """For each micro-batch."""
    bags, cuts = wanted.bags, wanted.bags.cuts
    # Each id is a term of its bag, unless the owners send sums, each of which is in one bag.
    term_cuts = starts_of(counts.first.sum(0)) if isinstance(wanted.rows, Jagged) else bags.key_cuts
    terms = wanted.terms.values[: term_cuts[-1]]
    offsets = rows.offsets.index_select(0, terms)
    bag_of_term = backend.segment_ids(wanted.terms.starts, len(terms)) if grads else terms
    for number, sizes in enumerate(bags.sizes.tolist()):
        own, first = slice(*term_cuts[number : number + 2]), int(cuts[number])
        members = Jagged(offsets, wanted.terms.starts[first : cuts[number + 1] + 1])
        if grads is None:
            yield GroupUse(lookups, sizes, members, members, offsets)
            continue
        holders, starts = backend.counting_sort(terms[own], len(grads.offsets), bag_of_term[own])
        uses = Jagged(holders.sub_(first) if first else holders, starts)
        yield GroupUse(lookups, sizes, members, uses, grads.offsets)
