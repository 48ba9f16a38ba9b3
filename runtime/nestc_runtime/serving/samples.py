"""Joins, compares and cuts the checked samples of requests."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.serving.protocol import Array
from nestc_runtime.spec import Ids


def joined(requests: Sequence[Columns]) -> Columns:
    """One batch of all their samples, in order."""
    first = requests[0]
    if len(requests) == 1:
        return first
    floats = {name: np.concatenate([x.floats[name] for x in requests]) for name in first.floats}
    lists = {name: Jagged.cat([x.lists[name] for x in requests]) for name in first.lists}
    return Columns(sum(x.samples for x in requests), floats, lists)


def values_in(columns: Columns) -> int:
    return columns.samples + sum(len(lists.values) for lists in columns.lists.values())


def lengths_of(columns: Columns, tokens: Ids) -> Ints:
    """How many of those tokens each sample has."""
    lengths = columns.lists[tokens.input].lengths.numpy()
    dropped = tokens.drop_first + tokens.drop_last
    return np.maximum(lengths - dropped, 0) if dropped else lengths


def contents(sample: Columns, names: Collection[str]) -> Mapping[str, Array]:
    """The values of those inputs, by which prefixes are compared."""
    return {
        name: sample.floats[name] if name in sample.floats else sample.lists[name].values.numpy()
        for name in names
    }


def trimmed(sample: Columns, names: Collection[str], first: int, last: int) -> Columns:
    """One sample, with the lists of those names less their `first` and `last` so many values."""

    def lists() -> Iterator[tuple[str, Jagged]]:
        for name, whole in sample.lists.items():
            values = whole.values[first : len(whole.values) - last]
            yield name, Jagged(values, torch.tensor([0, len(values)])) if name in names else whole

    return Columns(1, sample.floats, dict(lists()))


def only(columns: Columns, names: Collection[str]) -> Columns:
    floats = {name: column for name, column in columns.floats.items() if name in names}
    lists = {name: column for name, column in columns.lists.items() if name in names}
    return Columns(columns.samples, floats, lists)
