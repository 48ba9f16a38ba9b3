"""Puts micro-batches' outputs back into the order of the user's samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.graph import Output
from nestc_runtime.spec import Prediction
from nestc_runtime.training.stages.values import PartResult


def in_order(results: Sequence[PartResult], output: Prediction) -> Output:
    if output.top_k:  # still its queries, as `Search.pack` gives them
        output = Prediction(output.name, 1, per_token=True)
    no_values = torch.empty(0, output.width, dtype=torch.float32)
    no_integers = torch.empty(0, dtype=torch.int64)
    order = _joined([result.samples for result in results], no_integers).argsort()
    parts = [result.values[output.name] for result in results]
    if not output.per_token:
        return _joined([part for part in parts if isinstance(part, Tensor)], no_values)[order]
    values = _joined([part[0] for part in parts], no_values)
    lengths = _joined([part[1] for part in parts], no_integers)
    tokens = Jagged.from_lengths(torch.arange(len(values)), lengths).take(order)
    return values[tokens.values], lengths[order]


def _joined(parts: list[Tensor], nothing: Tensor) -> Tensor:
    return torch.cat(parts).cpu() if parts else nothing
