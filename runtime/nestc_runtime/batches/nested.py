"""A batch in its loader's own form, split by sample: what a TorchRec model's `forward` takes.

The program has an input for each feature that a table reads. Everything else in the batch travels
beside those, on the host, and takes its first form again for each micro-batch.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.torchrec import JaggedTensor, checked_lengths
from nestc_runtime.errors import BatchError

Samples = slice | Tensor
"""Some of a batch's samples: a range with both its ends, or their places."""
Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Column:
    """A value with one entry for each sample, and how to give it its first form."""

    values: Any  # a tensor, an array or a list
    form: Callable[[Any], object] = lambda values: values

    def take(self, samples: Samples) -> Self:
        if isinstance(samples, slice) or isinstance(self.values, Tensor):
            return replace(self, values=self.values[samples])
        if isinstance(self.values, np.ndarray):
            return replace(self, values=self.values[samples.numpy()])
        return replace(self, values=[self.values[place] for place in samples.tolist()])

    def build(self, move: Move) -> object:
        values = self.values
        return self.form(move(values) if isinstance(values, Tensor) else copy.copy(values))


@dataclass(frozen=True)
class KeyedLists:
    """A copy of a `KeyedJaggedTensor`, or with no keys, of a `JaggedTensor`."""

    kind: type
    keys: Sequence[str] | None
    values: Tensor
    weights: Tensor | None
    lengths: Tensor  # [keys, samples]

    @cached_property
    def starts(self) -> Tensor:
        """`[keys, samples + 1]`: where each list begins among its key's values."""
        return torch.nn.functional.pad(self.lengths.cumsum(1), (1, 0))

    @cached_property
    def spans(self) -> list[slice]:
        """Each key's values."""
        return [slice(*ends) for ends in pairwise([0, *self.starts[:, -1].cumsum(0).tolist()])]

    def take(self, samples: Samples) -> Self:
        starts = self.starts + torch.tensor([[span.start] for span in self.spans])
        lengths = self.lengths[:, samples].contiguous()

        def chosen(values: Tensor) -> Tensor:
            if isinstance(samples, slice):
                ends = starts[:, [samples.start, samples.stop]].tolist()
                return torch.cat([values[first:stop] for first, stop in ends])
            return values[tokens_of(starts[:, samples].flatten(), lengths.flatten())]

        weights = None if self.weights is None else chosen(self.weights)
        return replace(self, values=chosen(self.values), weights=weights, lengths=lengths)

    def build(self, move: Move) -> Any:
        weights = None if self.weights is None else move(self.weights)
        parts = {"values": move(self.values), "weights": weights}
        parts["lengths"] = move(self.lengths.flatten())
        if self.keys is None:
            return self.kind(**parts)
        counts = [span.stop - span.start for span in self.spans]  # or TorchRec waits for a device
        return self.kind(keys=list(self.keys), length_per_key=counts, **parts)


@dataclass(frozen=True)
class NestedBatch:
    tree: object  # the user's containers, around `_Column`s, `KeyedLists` and constants
    samples: int
    count: Callable[[Any], object] | None  # the user's: how many terms a batch's loss has

    @classmethod
    def of(cls, batch: object, count: Callable[[Any], object] | None = None) -> Self:
        """Copies the batch to the host, since a loader may refill its tensors."""
        tree = map_leaves(_copied_if_jagged, batch)
        jagged = [leaf for leaf in leaves_of(tree) if isinstance(leaf, KeyedLists) and leaf.keys]
        if not jagged:
            raise BatchError(
                f"the batch, of type {type(batch).__name__}, holds no KeyedJaggedTensor; it must "
                "be a dataclass, tuple or dict with one inside"
            )
        samples = jagged[0].lengths.shape[1]
        return cls(map_leaves(partial(_by_sample, samples=samples), tree), samples, count)

    @cached_property
    def terms(self) -> int:
        """How many terms the loss of these samples is the mean of."""
        if self.count is None or not self.samples:
            return self.samples
        counted: Any = self.count(self.build(lambda tensor: tensor)[0])
        try:
            if float(counted) >= 0 and float(counted).is_integer():
                return int(counted)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise BatchError(f"`count` must give a whole number of terms, not {counted!r}")

    @cached_property
    def features(self) -> dict[str, list[tuple[KeyedLists, int]]]:
        """Wherever each key is: the jagged tensor, and its number there."""
        found: dict[str, list[tuple[KeyedLists, int]]] = {}
        for leaf in leaves_of(self.tree):
            for number, key in enumerate((isinstance(leaf, KeyedLists) and leaf.keys) or ()):
                found.setdefault(key, []).append((leaf, number))
        return found

    def take(self, samples: Samples) -> Self:
        def chosen(_: str, leaf: object) -> object:
            return leaf.take(samples) if isinstance(leaf, _Column | KeyedLists) else leaf

        size = samples.stop - samples.start if isinstance(samples, slice) else len(samples)
        return replace(self, tree=map_leaves(chosen, self.tree), samples=size)

    def build(self, move: Move) -> tuple[object, dict[str, Tensor]]:
        """The user's batch with `move` applied to its tensors, and each feature's ids in it."""
        ids: dict[str, Tensor] = {}

        def built(_: str, leaf: object) -> object:
            if not isinstance(leaf, KeyedLists):
                if isinstance(leaf, _Column):
                    return leaf.build(move)
                return move(leaf) if isinstance(leaf, Tensor) else leaf
            values = (jagged := leaf.build(move)).values()
            for key, span in zip(leaf.keys or (), leaf.spans, strict=False):
                ids.setdefault(key, values[span])
            return jagged

        return map_leaves(built, self.tree), ids


def tokens_of(starts: Tensor, lengths: Tensor) -> Tensor:
    """The places of the tokens of these lists, end to end."""
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts))


def map_leaves(change: Callable[[str, Any], object], value: Any, path: str = "batch") -> Any:
    """Copies dataclasses, tuples, lists and dicts, changing each value in them, given its path."""
    if isinstance(value, _Column | KeyedLists) or _is_plain_list(value):
        return change(path, value)
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item, f"{path}[{n}]") for n, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: map_leaves(change, x, f"{path}[{key!r}]") for key, x in value.items()})
        return mapping
    if not (names := _attributes(value)):
        return change(path, value)
    value = copy.copy(value)
    for name in names:
        object.__setattr__(value, name, map_leaves(change, getattr(value, name), f"{path}.{name}"))
    return value


def leaves_of(value: object) -> Iterator[Any]:
    found: list[object] = []
    map_leaves(lambda _, leaf: found.append(leaf), value)
    return iter(found)


def _attributes(value: object) -> list[str]:
    """Those of a dataclass, or of a plain class that is one of TorchRec's `Pipelineable`s."""
    if isinstance(value, Tensor | type) or hasattr(value, "length_per_key") or _is_jagged(value):
        return []
    if dataclasses.is_dataclass(value):
        declared = (field.name for field in dataclasses.fields(value))
        return list(dict.fromkeys([*declared, *getattr(value, "__dict__", ())]))
    is_record = isinstance(value, SimpleNamespace) or hasattr(value, "record_stream")
    return list(getattr(value, "__dict__", ())) if is_record else []


def _is_plain_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(x, str | bytes | int | float) for x in value)


def _is_jagged(value: object) -> bool:
    return hasattr(value, "lengths") and isinstance(value, JaggedTensor) and callable(value.lengths)


def _copied_if_jagged(path: str, value: Any) -> object:
    if not _is_jagged(value):
        return value
    keys = list(value.keys()) if hasattr(value, "keys") else None
    if keys == []:
        return value
    starts, _, _ = checked_lengths(value, len(keys or [path]), f"`{path}`")
    lengths = starts.diff().to(value.lengths().dtype)
    weights = value.weights_or_none()
    weights = None if weights is None else _on_host(weights)
    return KeyedLists(type(value), keys, _on_host(value.values()), weights, lengths)


def _by_sample(path: str, value: Any, samples: int) -> object:
    """A scalar, or anything that is no tensor, goes whole to every micro-batch."""
    leaf: _Column | KeyedLists
    if isinstance(value, KeyedLists):
        leaf, size = value, value.lengths.shape[1]
    elif isinstance(value, Tensor | np.ndarray) and value.ndim:
        leaf = _Column(_on_host(value) if isinstance(value, Tensor) else value.copy())
        size = len(value)
    elif hasattr(value, "key_dim") and value.key_dim() == 1:  # a KeyedTensor
        kind, keys, widths = type(value), list(value.keys()), list(value.length_per_key())
        leaf = _Column(_on_host(value.values()), lambda values: kind(keys, widths, values))
        size = len(leaf.values)
    elif _is_plain_list(value) and len(value) == samples:
        return _Column(list(value))
    else:
        return _on_host(value) if isinstance(value, Tensor) else value
    if size != samples:
        raise BatchError(
            f"`{path}` has {size} samples, but the batch's first KeyedJaggedTensor has {samples}\n"
            "help: a batch is split along its tensors' first dimension; put values for each id in "
            "a JaggedTensor, and constants in the model"
        )
    return leaf


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
