"""Metrics over all ranks' samples, with one record each. A metric is NaN where it is undefined."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from nestc_runtime.dense.scored import Scored
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.metrics.auc import Auc
from nestc_runtime.model.ranking import gather_queries, not_finite, target_places
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.sequences.queries import Queries
from nestc_runtime.spec import Metric

QUERIES_AT_ONCE = 1 << 14  # each pass over a table ranks about this many samples

Term = Callable[[Tensor, Tensor], Tensor]
"""A number for each of the values, given them and their labels."""


class Accumulator(Protocol):
    def add(self, scored: Scored) -> None: ...

    def total(self, network: Network) -> float:
        """A collective, with the same result on every rank."""


class Means:
    """A metric that is a function of some terms' weighted means, over the width and the samples."""

    def __init__(self, *terms: Term, finish: Callable[..., Tensor] = lambda mean: mean) -> None:
        self._terms, self._finish = terms, finish
        self._sums = torch.zeros(1 + len(terms), dtype=torch.float64)

    def add(self, scored: Scored) -> None:
        values = scored.values.double()
        labels = values if scored.labels is None else scored.labels.double()
        ones = values.new_ones(len(values))
        terms = torch.stack([ones, *(term(values, labels).mean(1) for term in self._terms)])
        self._sums += terms @ (ones if scored.weights is None else scored.weights[:, 0].double())

    def total(self, network: Network) -> float:
        network.all_reduce(self._sums)
        result = float(self._finish(*self._sums[1:] / self._sums[0]))
        return result if math.isfinite(result) else math.nan


def _log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, labels, reduction="none")


def _label(_: Tensor, labels: Tensor) -> Tensor:
    return labels


def _over_entropy(loss: Tensor, rate: Tensor) -> Tensor:
    """Divides by the log loss of always predicting the mean label."""
    return loss / -(rate.xlogy(rate) + (1 - rate).xlogy(1 - rate))


def _ranked(metric: Metric, gain: Callable[[Tensor], Tensor]) -> Means:
    """Its values are how many rows come before each target. Only the first k gain anything."""
    return Means(lambda ahead, _: gain(ahead) * (metric.k - ahead).clamp(0, 1))


METRICS: Mapping[str, Callable[[Metric], Accumulator]] = {
    "auc": lambda metric: Auc(metric.grouped),
    "logloss": lambda _: Means(_log_loss),
    "ne": lambda _: Means(_log_loss, _label, finish=_over_entropy),
    "calibration": lambda _: Means(lambda logits, _: logits.sigmoid(), _label, finish=torch.div),
    "mse": lambda _: Means(lambda values, labels: (values - labels).square()),
    "average": lambda _: Means(lambda values, _: values),
    "hit_rate": lambda metric: _ranked(metric, torch.ones_like),
    "ndcg": lambda metric: _ranked(metric, lambda ahead: 1 / torch.log2(ahead + 2)),
}


class Evaluator:
    """Computes all of a program's metrics over one run. Every rank tells it of every batch."""

    def __init__(self, model: ShardedModel, drain: Callable[[], object] = lambda: None) -> None:
        """`drain` stops a pipeline in flight, whose collectives must not mix with the ranking's."""
        self._model, self._drain = model, drain
        self._accumulators = {m: METRICS[m.kind](m) for m in model.spec.metrics}
        self._waiting: dict[Metric, list[Queries]] = {m: [] for m in self._accumulators if m.table}
        self._rows = self._ranked_rows = 0  # of all ranks, so that all decide alike
        self._faults: list[tuple[int, str, float]] = []  # at most one: a row, a metric and a value

    def add(self, results: Sequence[Mapping[str, Any]], samples: int) -> None:
        """Takes what the dense graph gave for each micro-batch, and the global batch's size."""
        for result in results:
            for metric, accumulator in self._accumulators.items():
                if metric.table:
                    self._waiting[metric].append(queries := Queries(*result[metric.name]))
                    self._note_faults(metric, queries.places, queries.vectors, queries.weights)
                else:
                    accumulator.add(scored := Scored(*result[metric.name]))
                    self._note_faults(metric, scored.places, *scored[:3])
        self._rows += samples
        if self._rows - self._ranked_rows >= QUERIES_AT_ONCE:
            self._rank()

    def results(self) -> dict[str, float]:
        """A collective. It raises `BatchError` if any rank gave a metric what is not finite."""
        network = self._model.network
        faults = (json.loads(text) for text in network.all_gather_text(json.dumps(self._faults)))
        for row, name, value in sorted(fault for found in faults for fault in found)[:1]:
            raise not_finite(f"an argument of the metric `{name}`", value, row)
        self._rank()
        return {metric.name: each.total(network) for metric, each in self._accumulators.items()}

    def _note_faults(self, metric: Metric, places: Tensor | None, *columns: Tensor | None) -> None:
        for column in columns:
            if places is not None and column is not None:
                wrong = (~column.isfinite() & (places[:, None] >= 0)).nonzero()
                if len(wrong):
                    item, part = wrong[places[wrong[:, 0]].argmin()]
                    fault = self._rows + int(places[item]), metric.name, float(column[item, part])
                    self._faults = [min([fault, *self._faults], key=lambda fault: fault[0])]

    def _rank(self) -> None:
        """Ranks the waiting targets of all ranks. Metrics with the same queries share one pass."""
        if self._rows == self._ranked_rows or not self._waiting:
            return
        self._drain()
        self._ranked_rows, shard, network = self._rows, self._model.shard, self._model.network
        done: list[tuple[str | None, Queries, Tensor]] = []
        for metric, waiting in self._waiting.items():
            table = next(table for table in shard.tables if table.name == metric.table)
            queries = gather_queries(waiting, shard.columns(table)["weight"].shape[1], network)
            waiting.clear()
            known = (
                x for name, other, x in done if name == table.name and queries.rank_like(other)
            )
            if (ahead := next(known, None)) is None:
                ahead = target_places(queries, table.name, shard, network)
                done.append((table.name, queries, ahead))
            if network.rank == 0:  # every rank has all of them
                self._accumulators[metric].add(Scored(ahead[:, None], weights=queries.weights))
