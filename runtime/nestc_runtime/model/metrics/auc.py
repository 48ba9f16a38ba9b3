"""The exact AUC, whole or averaged over ids (GAUC). A tie counts half.

Each rank keeps its own samples until the end. They are then exchanged once, so that each rank has
one range of the scores, or some of the ids, and no rank ever holds them all.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.hashing import mix
from nestc_runtime.dense.scored import Scored
from nestc_runtime.distributed.network import Network

_SORTED_AT_ONCE = 1 << 15  # about so many rows: sorts of one size keep the whole linear
_SAMPLES_A_RANK = 256  # of the scores, from which the ranks' ranges are chosen

Doubles = NDArray[np.float64]


class _Rows(NamedTuple):
    scores: Tensor
    positive: Tensor
    weights: Tensor
    groups: Tensor

    def take(self, places: Tensor) -> "_Rows":
        return _Rows(*(column[places] for column in self))


class Auc:
    def __init__(self, grouped: bool) -> None:
        self._grouped = grouped
        kinds = torch.float32, torch.bool, torch.float32, torch.int64
        self._columns = [[torch.empty(0, dtype=kind)] for kind in kinds]

    def add(self, scored: Scored) -> None:
        assert scored.labels is not None
        scores = scored.values[:, 0].float()
        weights = torch.ones_like(scores) if scored.weights is None else scored.weights[:, 0]
        groups = scores.new_zeros(len(scores), dtype=torch.int64)
        groups = groups if scored.groups is None else scored.groups
        rows = _Rows(scores, scored.labels[:, 0] > 0.5, weights.float(), groups)
        for column, part in zip(self._columns, rows, strict=True):
            column.append(part.clone())  # a view would keep, or follow, the whole batch

    def total(self, network: Network) -> float:
        rows = _Rows(*(torch.cat(self._columns.pop(0)) for _ in _Rows._fields))
        network.all_reduce(broken := rows.scores.isnan().sum()[None])
        if broken:
            return math.nan
        owners = _by_id(rows, network.size) if self._grouped else _by_score(rows, network)
        rows = _exchanged(rows, owners, network)
        return _mean_auc(rows, network) if self._grouped else _whole_auc(rows, network)


def _whole_auc(rows: _Rows, network: Network) -> float:
    """Every positive also beats the negatives of the ranks before, whose scores are all lower."""
    own = torch.from_numpy(_pairs(rows).sum(1))
    positives, negatives, won = torch.cat(list(network.all_gather(own[None]))).T
    won = won + positives * (negatives.cumsum(0) - negatives)
    return float(won.sum() / (positives.sum() * negatives.sum()))


def _mean_auc(rows: _Rows, network: Network) -> float:
    sums = np.zeros(2)
    count = min(len(rows.scores) // _SORTED_AT_ONCE + 1, 1 << 16)
    buckets = (mix(rows.groups.numpy()) >> 32) % count
    for places in _places_of_each(buckets.astype(np.uint16), count):
        positives, negatives, won = _pairs(rows.take(places))
        both = positives * negatives > 0
        sizes = (positives + negatives)[both]
        sums += sizes @ (won[both] / (positives * negatives)[both]), sizes.sum()
    network.all_reduce(total := torch.from_numpy(sums))
    return float(total[0] / total[1])


def _pairs(rows: _Rows) -> Doubles:
    """`[3, groups]`: the weight of the positives, of the negatives, and of pairs in right order."""
    if not len(rows.scores):
        return np.zeros((3, 0))
    order = np.lexsort((rows.scores.numpy(), rows.groups.numpy()))
    scores, positive, weights, groups = (column.numpy()[order] for column in rows)
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    ties = np.flatnonzero(new_group | np.r_[True, scores[1:] != scores[:-1]])
    positives = np.add.reduceat(weights * positive, ties, dtype=np.float64)
    negatives = np.add.reduceat(weights * ~positive, ties, dtype=np.float64)
    firsts, below = np.flatnonzero(new_group[ties]), negatives.cumsum() - negatives
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(ties)))
    won = positives * (below + negatives / 2)
    return np.add.reduceat(np.stack([positives, negatives, won]), firsts, axis=1)


def _by_id(rows: _Rows, ranks: int) -> NDArray[np.integer]:
    owners: NDArray[np.int64] = mix(rows.groups.numpy()) % ranks
    return owners


def _by_score(rows: _Rows, network: Network) -> NDArray[np.integer]:
    some = rows.scores[:: len(rows.scores) // _SAMPLES_A_RANK + 1]
    samples = torch.cat(list(network.all_gather(some))).sort().values
    bounds = [part[-1:] for part in samples.tensor_split(network.size)[:-1]]
    return np.searchsorted(torch.cat([samples[:0], *bounds]).numpy(), rows.scores.numpy())


def _exchanged(rows: _Rows, owners: NDArray[np.integer], network: Network) -> _Rows:
    if network.size == 1:
        return rows
    places = _places_of_each(owners.astype(np.min_scalar_type(network.size)), network.size)
    sent, each = [len(part) for part in places], [1] * network.size
    network.exchange(torch.tensor(sent), each, counts := torch.tensor(each), each)
    received = _Rows(*(column.new_empty(int(counts.sum())) for column in rows))
    order = torch.cat(places)
    for column, arriving in zip(rows, received, strict=True):
        network.exchange(column[order], sent, arriving, counts.tolist())
    return received


def _places_of_each(keys: NDArray[np.unsignedinteger], count: int) -> list[Tensor]:
    """numpy sorts keys of 16 bits by their digits, in linear time."""
    order = torch.from_numpy(keys.argsort(kind="stable"))
    return list(order.split(np.bincount(keys, minlength=count).tolist()))
