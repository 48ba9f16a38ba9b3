"""Sampled softmax over cosine similarities, summed over the samples or tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from nestc_runtime.dense.compiling import uncompiled
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.dense.losses import Weighting, total
from nestc_runtime.dense.pick_kernels import PickKernels
from nestc_runtime.dense.seeds import derive, random_words, streams
from nestc_runtime.sequences.kernels import picked_products
from nestc_runtime.sequences.tiles import Tile, Tiling, bundles, rows_at, tile_size

_EPS = 1e-6
_MASKED = -1e30  # finite, so that a query whose every negative is masked has no NaN gradient

Candidates = tuple[Tensor, Tensor]
"""Rows of a table, and their ids."""


@dataclass(frozen=True)
class _Queries:
    vectors: Tensor  # of length 1 / temperature, so that a dot product is a logit
    targets: Tensor
    absent: Tensor
    lists: Lists
    batch: MicroBatch


class SampledSoftmax(nn.Module):
    """Each of the step, a sample or a token has `negatives` of its own, as `per` says.

    With a `group`, a query also meets what its run's other samples `share`: their targets, or
    the logits that their tokens at the same position gave their own negatives.
    """

    def __init__(
        self,
        seed: int,
        name: str,
        *,
        negatives: int,
        temperature: float,
        per: Literal["step", "sample", "token"] = "step",
        dtype: Literal["fp32", "fp16"] = "fp32",
        group: int | None = None,
        share: Literal["targets", "logits"] = "targets",
    ) -> None:
        super().__init__()
        self.key = derive("negatives", seed, name)
        self.negatives, self.temperature, self.per = negatives, temperature, per
        self.held = torch.float16 if dtype == "fp16" else None
        self.group, self.share = group, share

    @uncompiled
    def forward(
        self,
        state: Tensor,
        targets: Candidates,
        drawn: Candidates,
        batch: MicroBatch,
        lists: Lists | None = None,
        absent: Tensor | None = None,
        **weighting: Unpack[Weighting],
    ) -> Tensor:
        """A sample whose target is `absent`, being the last of an empty list, takes no part."""
        rows, ids = targets
        absent = torch.zeros_like(ids, dtype=torch.bool) if absent is None else absent
        ones = Lengths(torch.ones_like(ids), torch.ones(len(ids), dtype=torch.int64))
        lists = lists or Lists(ones)
        queries = _Queries(_unit(state) / self.temperature, ids, absent, lists, batch)
        rows = _unit(rows)
        positive = (queries.vectors * rows).sum(1)
        negative = self._against_drawn(queries, drawn)
        if self.group and self.share == "logits":
            negative = _shared_by_position(
                negative.masked_fill(absent, _MASKED), queries, self.group
            )
        elif self.group:
            negative = negative.logaddexp(_against_run(queries, rows, self.group))
        terms = functional.softplus(negative - positive).masked_fill(absent, 0)
        return total(terms.unsqueeze(1), **weighting)

    def picks(self, keys: Tensor, pool: int) -> Tensor:
        """`[keys, negatives]`: places in the pool, for the streams of some samples or tokens."""
        return (random_words(keys, self.negatives).long() + 2**31).mul_(pool) >> 32

    def _against_drawn(self, queries: _Queries, drawn: Candidates) -> Tensor:
        rows, ids = drawn
        if self.per != "step" and (kernels := queries.batch.picks.get(rows.shape[1])):
            return self._against_picks(queries, drawn, kernels)

        def masked(tile: Tile) -> Tensor:
            return _equal(queries.targets, ids, tile)

        def tiles() -> Iterator[Tile]:
            return self._tiles(queries, *rows.shape)

        return _log_sums(queries.vectors, _unit(rows), tiles, masked, self.held)

    def _against_picks(self, queries: _Queries, drawn: Candidates, kernels: PickKernels) -> Tensor:
        """The kernels gather no rows, so a tile holds as many logits as it would floats."""
        (rows, ids), lists = drawn, queries.lists
        if self.per == "token":
            keys = streams(self.key, queries.batch, lists)
        else:
            keys = streams(self.key, queries.batch)[lists.owners]

        def tiles() -> Iterator[Tile]:
            for some in _segments(lists, self.negatives):
                yield Tile(some[:, None], some[:, None], self.picks(keys[some], len(rows)))

        def compute(tile: Tile, some: Tensor, pool: Tensor) -> Tensor:
            logits = picked_products(kernels, some[:, 0], pool, tile.keys, self.held)
            masked = _equal(queries.targets, ids, tile)
            return logits[:, None].masked_fill(masked, _MASKED).logsumexp(2, keepdim=True)

        return Tiling(tiles, compute, 1)(queries.vectors, [], [_unit(rows)]).squeeze(1)

    def _tiles(self, queries: _Queries, pool: int, width: int) -> Iterator[Tile]:
        """Picks are made again for the backward pass, so nothing holds tokens x negatives."""
        lists, count, device = queries.lists, self.negatives, queries.vectors.device
        if self.per == "step":
            for some in _segments(lists, count):
                yield Tile(some[None], some[None], torch.arange(pool, device=device)[None])
        elif self.per == "sample":
            keys = streams(self.key, queries.batch)
            for bundle in bundles(lists, lambda rows, _: count * (rows + width)):
                yield from bundle.tiles(self.picks(keys[bundle.lists], pool))
        else:
            keys = streams(self.key, queries.batch, lists)
            for some in _segments(lists, count * width):
                yield Tile(some[:, None], some[:, None], self.picks(keys[some], pool))


def _segments(lists: Lists, floats_each: int) -> Iterable[Tensor]:
    tokens = torch.arange(lists.tokens, device=lists.lengths.device)
    return tokens.split(max(1, tile_size(lists).floats // floats_each)) if len(tokens) else ()


def _against_run(queries: _Queries, targets: Tensor, group: int) -> Tensor:
    """Each query against the targets of its run's other samples."""
    places = queries.batch.places[queries.lists.owners]
    order, runs = places.argsort(stable=True), _runs(queries, group)
    places, ids, absent = places[order], queries.targets[order], queries.absent[order]
    groups = bundles(runs, lambda rows, length: length * (rows + targets.shape[1]))
    tiles = [tile for bundle in groups for tile in bundle.tiles(bundle.tokens)]

    def masked(tile: Tile) -> Tensor:
        padding = functional.pad(tile.keys.diff() == 0, (1, 0)) | rows_at(absent, tile.keys)
        return _equal(ids, ids, tile) | _equal(places, places, tile) | padding.unsqueeze(1)

    sums = _log_sums(queries.vectors[order], targets[order], lambda: tiles, masked)
    return sums[order.argsort()]


def _runs(queries: _Queries, group: int) -> Lists:
    """A list of tokens for each run, in the order of places."""

    def count(lengths: Tensor, places: Tensor) -> Tensor:
        by_place = functional.pad(lengths[places.argsort()], (0, -len(places) % group))
        return by_place.view(-1, group).sum(1)

    lists, places = queries.lists, queries.batch.places
    on_host = places.cpu() if queries.batch.host_places is None else queries.batch.host_places
    return Lists(Lengths(count(lists.lengths, places), count(lists.host_lengths, on_host)))


def _shared_by_position(log_sums: Tensor, queries: _Queries, group: int) -> Tensor:
    """TurboGR's logit sharing: up to `group` times the negatives, for no more products."""
    lists, places = queries.lists, queries.batch.places
    rows = places.argsort().argsort()[lists.owners]  # sorted by place, runs lie end to end
    shape = -(-len(places) // group), group, int(lists.host_lengths.max())
    at = rows // group, rows % group, lists.positions
    grid = log_sums.new_full(shape, _MASKED).index_put(at, log_sums)
    return grid.logsumexp(1, keepdim=True).expand(shape)[at]


def _log_sums(
    queries: Tensor,
    keys: Tensor,
    tiles: Callable[[], Iterable[Tile]],
    masked: Callable[[Tile], Tensor],
    held: torch.dtype | None = None,
) -> Tensor:
    """For each query, the log of the sum of exp(logit) over the keys that it meets."""

    def compute(tile: Tile, some: Tensor, met: Tensor) -> Tensor:
        logits = (some @ met.mT).masked_fill_(masked(tile), _MASKED)
        return logits.logsumexp(2, keepdim=True)

    return Tiling(tiles, compute, 1, held)(queries, [keys]).squeeze(1)


def _equal(of_queries: Tensor, of_keys: Tensor, tile: Tile) -> Tensor:
    return rows_at(of_queries, tile.queries)[:, :, None] == rows_at(of_keys, tile.keys)[:, None]


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=1, eps=_EPS)
