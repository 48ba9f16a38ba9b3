"""Metrics over all ranks' samples. Each is NaN where it is undefined."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from nestc_runtime.distributed.network import Network
from nestc_runtime.model.metrics.ranking import gather_queries, rows_ahead
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.sequences.queries import Queries
from nestc_runtime.spec import Metric

QUERIES_AT_ONCE = 1 << 14  # each pass over a table ranks about this many samples


class Accumulator(Protocol):
    def add(self, scores: Tensor, labels: Tensor) -> None: ...

    def total(self, network: Network) -> float:
        """A collective, with the same result on every rank."""


class LogLoss:
    def __init__(self) -> None:
        self._sum_and_count = torch.zeros(2, dtype=torch.float64)

    def add(self, scores: Tensor, labels: Tensor) -> None:
        losses = binary_cross_entropy_with_logits(scores.double(), labels.double(), reduction="sum")
        self._sum_and_count += torch.tensor([losses.item(), scores.numel()], dtype=torch.float64)

    def total(self, network: Network) -> float:
        network.all_reduce(self._sum_and_count)
        return float(self._sum_and_count[0] / self._sum_and_count[1])


class Auc:
    """Exact, ties counting half. It keeps every score: four bytes a sample, on each rank."""

    def __init__(self) -> None:
        self._positives = [torch.empty(0, dtype=torch.float32)]
        self._negatives = [torch.empty(0, dtype=torch.float32)]

    def add(self, scores: Tensor, labels: Tensor) -> None:
        self._positives.append(scores[labels > 0.5].cpu())
        self._negatives.append(scores[labels <= 0.5].cpu())

    def total(self, network: Network) -> float:
        positives = torch.cat(list(network.all_gather(torch.cat(self._positives))))
        negatives = torch.cat(list(network.all_gather(torch.cat(self._negatives)))).sort().values
        pairs = len(positives) * len(negatives)
        if not pairs or positives.isnan().any() or negatives.isnan().any():
            return math.nan
        below = torch.searchsorted(negatives, positives).sum()
        not_above = torch.searchsorted(negatives, positives, right=True).sum()
        return int(below + not_above) / (2 * pairs)


_ACCUMULATORS: Mapping[str, Callable[[], Accumulator]] = {"auc": Auc, "logloss": LogLoss}

_GAINS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "hit_rate": torch.ones_like,
    "ndcg": lambda ahead: 1 / torch.log2(ahead + 2),
}
"""What a target among the first k is worth, given how many rows are ahead of it."""


class Rankings:
    """`hit_rate` and `ndcg`. Samples wait here until there are enough for a pass over a table."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.waiting: dict[Metric, list[Sequence[Tensor]]] = {metric: [] for metric in metrics}
        self._sums = {metric: torch.zeros(2, dtype=torch.float64) for metric in metrics}

    def rank(self, model: ShardedModel) -> None:
        """A collective."""
        done: list[tuple[str | None, Queries, Tensor]] = []
        for metric, waiting in self.waiting.items():
            shard, network = model.shard, model.network
            table = next(table for table in shard.tables if table.name == metric.table)
            queries = gather_queries(waiting, shard.columns(table)["weight"].shape[1], network)
            waiting.clear()
            known = (x for name, other, x in done if name == table.name and queries.same_as(other))
            if (ahead := next(known, None)) is None:
                pieces = ((ids, columns["weight"]) for ids, columns in shard.dump(table))
                network.all_reduce(ahead := rows_ahead(queries, pieces))
                done.append((table.name, queries, ahead))
            gains = _GAINS[metric.kind](ahead) * (metric.k - ahead).clamp(0, 1)
            self._sums[metric] += gains.new_tensor([gains.sum(), len(gains)])

    def totals(self) -> dict[str, float]:
        return {metric.name: float(sums[0] / sums[1]) for metric, sums in self._sums.items()}


class Evaluator:
    """All of a program's metrics, over one run. Every rank tells it of every batch."""

    def __init__(self, model: ShardedModel, drain: Callable[[], object] = lambda: None) -> None:
        """`drain` stops a pipeline in flight, whose collectives must not mix with the ranking's."""
        metrics = self._metrics = model.spec.metrics
        self._model, self._drain = model, drain
        self._accumulators = {m.name: _ACCUMULATORS[m.kind]() for m in metrics if not m.table}
        self._rankings = Rankings([metric for metric in metrics if metric.table])
        self._unranked = 0  # of all ranks' samples, so that all decide alike

    def add(self, results: Sequence[Mapping[str, Any]], samples: int) -> None:
        """Takes what `evaluate` gave for each micro-batch, and the global batch's size."""
        for result in results:
            for name, accumulator in self._accumulators.items():
                accumulator.add(*result[name])
            for metric, waiting in self._rankings.waiting.items():
                waiting.append(tuple(result[metric.name]))
        self._unranked += samples
        if self._unranked >= QUERIES_AT_ONCE:
            self._rank()

    def results(self) -> dict[str, float]:
        self._rank()
        network = self._model.network
        found = {name: each.total(network) for name, each in self._accumulators.items()}
        found |= self._rankings.totals()
        return {metric.name: found[metric.name] for metric in self._metrics}

    def _rank(self) -> None:
        if self._unranked and self._rankings.waiting:
            self._drain()
            self._rankings.rank(self._model)
        self._unranked = 0
