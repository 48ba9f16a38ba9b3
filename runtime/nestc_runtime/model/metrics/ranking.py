"""Ranks a target among all the rows of a sharded table. Queries travel, and rows stay put.

Unit vectors are rounded to 26 bits, so that every dot product is a whole number below 2^53. In
float64 it is then exact in any order of addition: equal rows tie, on whichever rank they lie.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.dense.lists import Lists
from nestc_runtime.distributed.network import Network
from nestc_runtime.sequences.queries import Queries

_SCALE = 2**26
_QUERIES, _ROWS = 256, 1024  # in one matrix of scores


def gather_queries(own: Sequence[Sequence[Tensor]], width: int, network: Network) -> Queries:
    """A collective: every rank's queries, on the host. A rank may have none."""
    vectors, ids = torch.empty(0, width, dtype=torch.float32), torch.empty(0, dtype=torch.int64)
    fields = zip((vectors, vectors, ids, ids, ids), *own, strict=True)
    joined = (torch.cat([part.cpu() for part in parts]) for parts in fields)
    return Queries(*(torch.cat(list(network.all_gather(field))) for field in joined))


def rows_ahead(queries: Queries, pieces: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """How many rows of these pieces, each ids and rows, come before each query's target.

    The count is NaN where a score is, or a broken model would rank every target first.
    """
    vectors = _whole(queries.vectors)
    bars = (vectors * _whole(queries.target_rows)).sum(1, keepdim=True)
    ahead = bars[:, 0] * 0
    lists = Lists(queries.excluded_lengths)
    cuts = [*lists.starts[::_QUERIES].tolist(), lists.tokens]
    for ids, rows in _in_order(pieces):
        ahead += rows.sum() * 0
        columns = torch.searchsorted(ids, queries.excluded).clamp_(max=len(ids) - 1)
        is_here = ids[columns] == queries.excluded
        for number, first in enumerate(range(0, len(vectors), _QUERIES)):
            some, own = slice(first, first + _QUERIES), slice(cuts[number], cuts[number + 1])
            scores = vectors[some] @ rows.T
            scores[lists.owners[own][is_here[own]] - first, columns[own][is_here[own]]] = -math.inf
            # Scores are whole, so a lower id wins a tie, and no more, by one point.
            scores.sub_(bars[some]).add_(ids < queries.targets[some, None])
            ahead[some] += scores.clamp_(0, 1).sum(1)
    return ahead


def _in_order(pieces: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[Tensor, Tensor]]:
    for ids, rows in pieces:
        for order in ids.argsort().split(_ROWS) if len(ids) else ():
            yield ids[order], _whole(rows[order])


def _whole(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.double(), dim=1, eps=1e-300).mul_(_SCALE).round_()
