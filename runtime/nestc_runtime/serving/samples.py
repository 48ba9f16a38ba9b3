"""Joins, compares and cuts the checked samples of requests, and finds the histories in them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.serving.protocol import Array
from nestc_runtime.spec import Ids, Pass, Spec

_BOOKKEEPING_BYTES = 4096  # of the key and the Python objects around one user's tensors
_PAGE = 32  # tokens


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


def room_for(tokens: int) -> int:
    """A prefix has some room to spare, so that a few new events need no copy of it."""
    return (tokens // _PAGE + 1) * _PAGE


@dataclass(frozen=True)
class History:
    """One sample's inputs to the program's prefixes."""

    sample: Columns
    values: Mapping[str, Array]  # by input
    growing: frozenset[str]  # the lists to which new events are added
    tokens: Mapping[str, int]  # by block
    bytes: int  # that its entry in the cache takes

    @property
    def length(self) -> int:
        return sum(self.tokens.values())

    def continues(self, earlier: "History") -> bool:
        """Whether this is the earlier one, perhaps with new events at its end."""
        return all(
            np.array_equal(self.values[name][: len(old) if name in self.growing else None], old)
            for name, old in earlier.values.items()
        )


class Histories:
    """Finds the `History` in a program's samples."""

    def __init__(self, spec: Spec) -> None:
        self._prefixes = spec.prefixes
        passes = [spec.passes[prefix.extend] for prefix in spec.prefixes]
        self.needs = Pass(
            inputs=tuple(dict.fromkeys(name for each in passes for name in each.inputs)),
            lookups=tuple(lookup for each in passes for lookup in each.lookups),
            aligned=tuple(pair for each in passes for pair in each.aligned),
        )
        """What a signal must give."""
        read_whole = {
            name
            for prefix, each in zip(spec.prefixes, passes, strict=True)
            for name in each.inputs
            if name not in prefix.lists
        }
        self._growing = frozenset(self.needs.inputs) - read_whole

    def of(self, sample: Columns) -> History:
        values = contents(sample, self.needs.inputs)
        tokens = {x.block: int(lengths_of(sample, x.tokens)[0]) for x in self._prefixes}
        size = sum(room_for(tokens[x.block]) * x.token_bytes for x in self._prefixes)
        size += sum(each.nbytes for each in values.values()) + _BOOKKEEPING_BYTES
        return History(only(sample, values), values, self._growing, tokens, size)
