"""Ranks a table's rows by their cosine with some queries, for `hit_rate`, `ndcg` and `top_k`.

Unit vectors are rounded to 26 bits, so that every dot product is a whole number below 2^53. In
float64 it is then exact in any order of addition: equal rows tie on whichever rank they lie, and
the lower id comes first. A table is given as pieces, each some ids and their rows, on the host.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.dense.compiling import is_exporting
from nestc_runtime.dense.lists import Lists

NO_ID = -1  # fills a `top_k` for which the table has too few rows
_SCALE = 2**26
_QUERIES, _ROWS = 256, 1024  # in one matrix of scores

Pieces = Iterable[tuple[Tensor, Tensor]]


class Queries(NamedTuple):
    """What a ranking metric keeps of a micro-batch: the samples that have a target."""

    vectors: Tensor
    excluded: Tensor  # each one's ids, end to end
    excluded_lengths: Tensor
    targets: Tensor
    target_rows: Tensor
    weights: Tensor
    places: Tensor  # in the global batch; -1 in the first packages, which do not give them

    @classmethod
    def of(
        cls,
        vectors: Tensor,
        target: tuple[Tensor, Tensor],
        absent: Tensor | None = None,
        exclude: tuple[Tensor, Tensor] | None = None,
        sample_weight: Tensor | None = None,
        mask: Tensor | None = None,
        places: Tensor | None = None,
    ) -> Self:
        """`target` is rows and ids, and `exclude` ids and lengths. `absent` samples are skipped."""
        rows, ids = target
        excluded, lengths = exclude or (ids[:0], torch.zeros_like(ids))
        kept = torch.ones_like(ids, dtype=torch.bool) if absent is None else ~absent
        if mask is not None:
            kept &= mask[:, 0] != 0
        weights = torch.ones_like(rows[:, :1]) if sample_weight is None else sample_weight
        places = torch.full_like(ids, -1) if places is None else places
        others = (x[kept] for x in (lengths, ids, rows, weights, places))
        return cls(vectors[kept], excluded[kept.repeat_interleave(lengths)], *others)

    def rank_like(self, other: "Queries") -> bool:
        """Whether their targets come out at the same places in one table."""
        return all(map(torch.equal, self[:4], other[:4]))


class Search(NamedTuple):
    """The queries of a `top_k`.

    They leave the dense graph packed as one list of floats a sample, which goes wherever any output
    can: the query's vector, and then the bits of each excluded id.
    """

    vectors: Tensor
    excluded: Tensor
    excluded_lengths: Tensor

    @staticmethod
    def pack(
        vectors: Tensor, exclude: tuple[Tensor, Tensor] | None = None
    ) -> "tuple[Tensor, Tensor] | Search":
        none = vectors.new_zeros(len(vectors), dtype=torch.int64)
        excluded, lengths = exclude or (none.new_empty(0), none)
        if is_exporting():  # the graph goes on to `best_ids`
            return Search(vectors, excluded, lengths)
        lists = Lists(vectors.shape[1] + 2 * lengths)
        packed = vectors.new_empty(lists.tokens, dtype=torch.float32)
        in_vector = lists.positions < vectors.shape[1]
        packed[in_vector] = vectors.float().flatten()
        packed[~in_vector] = excluded.contiguous().view(torch.float32)
        return packed[:, None], lists.lengths

    @classmethod
    def unpack(cls, packed: Tensor, lengths: Tensor, width: int) -> Self:
        in_vector = Lists(lengths).positions < width
        excluded = packed[~in_vector].view(-1, 2).view(torch.int64)[:, 0]
        return cls(packed[in_vector].view(-1, width), excluded, (lengths - width) // 2)


class Ranked(NamedTuple):
    """Each query's best rows, best first, as `[queries, k]`."""

    scores: Tensor
    ids: Tensor

    @classmethod
    def empty(cls, queries: int, k: int) -> Self:
        scores = torch.full((queries, k), -math.inf, dtype=torch.float64)
        return cls(scores, torch.full((queries, k), NO_ID))

    def merged(self, candidates: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Self:
        """The best among these and some more candidates: their queries, scores and ids."""
        count, k = self.ids.shape
        own = torch.arange(count).repeat_interleave(k), self.scores.flatten(), self.ids.flatten()
        queries, scores, ids = (torch.cat(column) for column in zip(own, *candidates, strict=True))
        order = torch.from_numpy(np.lexsort((ids.numpy(), -scores.numpy(), queries.numpy())))
        firsts = torch.searchsorted(queries[order], torch.arange(count))
        best = order[firsts[:, None] + torch.arange(k)]
        return type(self)(scores[best], ids[best])


def best_rows(search: Search, pieces: Pieces, k: int) -> Ranked:
    """Only a row that reaches a query's kth best score so far is ever sorted."""
    best = [Ranked.empty(len(block), k) for block in search.vectors.split(_QUERIES)]
    waiting = defaultdict(list)
    for some, ids, scores in _scores(search, pieces):
        block = some.start // _QUERIES
        bars = best[block].scores[:, -1:].clamp(min=-2.0 * _SCALE**2)  # so none is excluded
        queries, columns = (scores >= bars).nonzero(as_tuple=True)
        waiting[block].append((queries, scores[queries, columns], ids[columns]))
        if sum(len(found) for found, _, _ in waiting[block]) >= best[block].ids.numel():
            best[block] = best[block].merged(waiting.pop(block))
    merged = (ranked.merged(waiting[block]) for block, ranked in enumerate(best))
    return Ranked(*map(torch.cat, zip(*merged, strict=True)))


def best_ids(search: Search, sorted_ids: Tensor, rows: Tensor, k: int) -> Tensor:
    """The ids of `best_rows`, from one matrix of all the scores, which can be traced."""
    count = len(sorted_ids)
    if not count:
        return sorted_ids.new_full((len(search.vectors), k), NO_ID)
    # The spare columns fill a short answer, and take the exclusions of ids that have no row.
    scores = functional.pad(_whole(search.vectors) @ _whole(rows).T, (0, k), value=-math.inf)
    columns, is_here = _columns(sorted_ids, search.excluded)
    excluded = (
        Lists(search.excluded_lengths, tokens=len(columns)).owners,
        columns.where(is_here, count),
    )
    scores = scores.index_put(excluded, scores.new_full(columns.shape, -math.inf))
    # `topk` breaks ties as it likes. So it finds the kth score, and then ranks keys that never tie.
    bar, earlier = scores.topk(k).values[:, -1:], torch.arange(count + k, 0, -1, device=rows.device)
    columns = (
        torch.where(scores > bar, earlier + count + k, earlier * (scores == bar)).topk(k).indices
    )
    best, order = scores.gather(1, columns).sort(descending=True, stable=True)
    ids = sorted_ids[columns.gather(1, order).clamp(max=count - 1)]
    return ids.masked_fill(best == -math.inf, NO_ID)


def rows_ahead(queries: Queries, pieces: Pieces) -> Tensor:
    """`[2, queries]`: how many of these rows come before each target, and how many are the target.

    The count is NaN where a score is, or a broken model would rank every target first.
    """
    bars = (_whole(queries.vectors) * _whole(queries.target_rows)).sum(1, keepdim=True)
    ahead, found = counts = torch.zeros(2, len(bars), dtype=torch.float64)
    for some, ids, scores in _scores(Search(*queries[:3]), pieces):
        found[some] += _columns(ids, queries.targets[some])[1]
        # Scores are whole, so a lower id wins a tie, and no more, by one point.
        scores.sub_(bars[some]).add_(ids < queries.targets[some, None])
        ahead[some] += scores.clamp_(0, 1).sum(1)
    return counts


def _scores(search: Search, pieces: Pieces) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Block by block: some queries, some ids, and their scores, which are -inf where excluded."""
    vectors, lists = _whole(search.vectors), Lists(search.excluded_lengths)
    cuts = [*lists.starts[::_QUERIES].tolist(), lists.tokens]
    for ids, rows in _sorted_blocks(pieces):
        columns, is_here = _columns(ids, search.excluded)
        for number, first in enumerate(range(0, len(vectors), _QUERIES)):
            some, own = slice(first, first + _QUERIES), slice(cuts[number], cuts[number + 1])
            scores = vectors[some] @ rows.T
            scores[lists.owners[own][is_here[own]] - first, columns[own][is_here[own]]] = -math.inf
            yield some, ids, scores


def _columns(sorted_ids: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Where each id is among the sorted ones, and whether it is there at all."""
    columns = torch.searchsorted(sorted_ids, ids).clamp_(max=len(sorted_ids) - 1)
    return columns, sorted_ids[columns] == ids


def _sorted_blocks(pieces: Pieces) -> Pieces:
    for ids, rows in pieces:
        for order in ids.argsort().split(_ROWS) if len(ids) else ():
            yield ids[order], _whole(rows[order])


def _whole(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.double(), dim=1, eps=1e-300).mul_(_SCALE).round_()
