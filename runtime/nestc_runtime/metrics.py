"""Metrics over all ranks' samples. Each is NaN where it is undefined."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from nestc_runtime.network import Network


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


METRICS: Mapping[str, Callable[[], Accumulator]] = {"auc": Auc, "logloss": LogLoss}
