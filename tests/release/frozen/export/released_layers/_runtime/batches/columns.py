"""Checks a user's batch against the program's inputs."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..._runtime.arrays import Floats, Ints
from ..._runtime.batches.lists import Lists
from ..._runtime.batches.torchrec import unpacked
from ..._runtime.data.hashing import bucket
from ..._runtime.errors import BatchError
from ..._runtime.spec import Ids, Input, Pass, Spec

_Array = NDArray[Any]
Snapshot = Mapping[str, _Array | tuple[_Array, ...] | None]
"""A copy of a batch. What the program does not declare keeps only its name."""


@dataclass(frozen=True)
class Columns:
    """This rank's samples, checked. An `id` input is a list of one."""

    samples: int
    floats: Mapping[str, Floats]
    lists: Mapping[str, Lists]
    drawn: Mapping[str, Ints] = field(default_factory=dict)  # the step's negatives

    def view(self, ids: Ids) -> Lists:
        if ids.input in self.drawn:  # all the samples share them, so they go with the first
            values = self.drawn[ids.input]
            lengths = np.where(np.arange(self.samples), 0, len(values))
            return Lists(values[: lengths.sum()], lengths)
        lists = self.lists[ids.input].trimmed(ids.drop_first, ids.drop_last)
        return lists.last(1) if ids.last else lists

    def count(self, tokens: Ids | None) -> int:
        """How many tokens the lists hold or, with none, how many samples there are."""
        return self.samples if tokens is None else len(self.view(tokens).values)

    def take(self, samples: Ints) -> Self:
        floats = {name: column[samples] for name, column in self.floats.items()}
        lists = {name: column.take(samples) for name, column in self.lists.items()}
        return type(self)(len(samples), floats, lists, self.drawn)

    def between(self, first: int, stop: int) -> Self:
        floats = {name: column[first:stop] for name, column in self.floats.items()}
        lists = {name: column.between(first, stop) for name, column in self.lists.items()}
        return type(self)(stop - first, floats, lists, self.drawn)


def snapshot(batch: object, inputs: Collection[str]) -> Snapshot:
    """Copies, because a loader may refill its tensors while the batch is still in the pipeline."""
    batch = unpacked(batch, inputs)
    if not isinstance(batch, Mapping):
        raise BatchError(f"a batch is a dict from input name to tensor, not {type(batch).__name__}")
    return {str(k): _copied(k, value) if k in inputs else None for k, value in batch.items()}


def _copied(name: str, value: object) -> _Array | tuple[_Array, ...]:
    if (
        isinstance(value, tuple | list)
        and value
        and isinstance(value[0], torch.Tensor | np.ndarray)
    ):
        return tuple(_array(name, part) for part in value)
    return _array(name, value)


def _array(name: str, value: object) -> _Array:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        found = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise BatchError(f"input `{name}` must be a tensor of numbers, not {found}")
    return value.copy()


def no_samples(spec: Spec, needs: Pass) -> Columns:
    """The share of a rank whose batches have run out."""
    inputs, nothing = spec.inputs_of(needs), np.empty(0, np.int64)
    floats = {i.name: np.empty((0, i.size), np.float32) for i in inputs if "float" in i.kind}
    lists = {i.name: Lists(nothing, nothing) for i in inputs if i.name not in floats}
    return Columns(0, floats, lists)


def checked(batch: Snapshot, spec: Spec, needs: Pass) -> Columns:
    floats, lists, counts = {}, {}, {}
    for declared in spec.inputs_of(needs):
        name, value = declared.name, batch.get(declared.name)
        if value is None:
            nearest = difflib.get_close_matches(name, [k for k in batch if batch[k] is None], n=1)
            hint = f"; is it `{nearest[0]}`?" if nearest else ""
            raise BatchError(f"the batch has no input `{name}`{hint}")
        if "float" in declared.kind:
            floats[name] = _floats(declared, value)
            counts[name] = len(floats[name])
        else:
            lists[name] = _lists(declared, value)
            counts[name] = len(lists[name].lengths)
    columns = Columns(_common_count(counts), floats, lists)
    _check_ids(columns, spec, needs)
    return columns


def _common_count(counts: Mapping[str, int]) -> int:
    first, samples = next(iter(counts.items()), ("", 0))
    for name, count in counts.items():
        if count != samples:
            raise BatchError(f"input `{first}` has {samples} samples, but `{name}` has {count}")
    return samples


def _floats(declared: Input, value: _Array | tuple[_Array, ...]) -> Floats:
    with np.errstate(over="ignore"):
        floats = _matrix(declared.name, value, declared.size).astype(np.float32, copy=False)
    if declared.missing is not None:
        floats = np.where(np.isnan(floats), np.float32(declared.missing), floats)
    if not np.isfinite(floats).all():
        sample, column = np.argwhere(~np.isfinite(floats))[0]
        found = floats[sample, column]
        hint = "; declare `missing = VALUE` to replace it" if np.isnan(found) else ""
        raise BatchError(f"input `{declared.name}` has {found} in sample {sample}{hint}")
    return floats


def _lists(declared: Input, value: _Array | tuple[_Array, ...]) -> Lists:
    name = declared.name
    if declared.kind == "id":
        values = _integers(name, _single_ids(name, value))
        lengths = np.ones(len(values), np.int64)
    elif isinstance(value, tuple) and len(value) == 2:
        values, lengths = _integers(name, value[0]), _integers(name, value[1])
        if not 0 <= lengths.min(initial=0) <= lengths.max(initial=0) <= len(values):
            raise BatchError(f"input `{name}` has lengths outside 0 to its {len(values)} values")
        if lengths.sum() != len(values):
            raise BatchError(
                f"input `{name}` has {len(values)} values, but lengths that sum to {lengths.sum()}"
            )
    else:
        raise BatchError(f"input `{name}` is a list of ids, so it must be (values, lengths)")
    hashed = values if declared.hash is None else bucket(values, declared.hash)
    return Lists(hashed, lengths).last(declared.size)


def _single_ids(name: str, value: _Array | tuple[_Array, ...]) -> _Array | tuple[_Array, ...]:
    """TorchRec gives even these as lists."""
    if not (isinstance(value, tuple) and len(value) == 2):
        return value
    values, lengths = value
    if values.size != lengths.size or (lengths != 1).any():
        raise BatchError(f"input `{name}` is one id a sample; to give lists, declare it `ids`")
    return values


def _integers(name: str, value: _Array | tuple[_Array, ...]) -> Ints:
    array = _matrix(name, value, 1).ravel()
    if array.dtype.kind == "f" and array.size:
        raise BatchError(f"input `{name}` must be integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def _matrix(name: str, value: _Array | tuple[_Array, ...], width: int) -> _Array:
    wanted = "[B]" if width == 1 else f"[B, {width}]"
    if isinstance(value, tuple):
        raise BatchError(f"input `{name}` must be one tensor of shape {wanted}")
    if value.shape[1:] != (width,) and not (value.ndim == 1 and (width == 1 or not value.size)):
        raise BatchError(f"input `{name}` must have shape {wanted}, not {list(value.shape)}")
    return value.reshape(len(value), width)


def _check_ids(columns: Columns, spec: Spec, needs: Pass) -> None:
    rows = {table.name: table.rows for group in spec.groups for table in group.tables}
    bounds = [(x.ids, rows[x.table], f"table `{x.table}` has rows") for x in needs.lookups]
    bounds += [(x.ids, x.classes, "the classes are") for x in needs.targets]
    for ids, count, what in bounds:
        if count is None or ids.input not in columns.lists:
            continue
        values = columns.view(ids).values
        if values.size and values.view(np.uint64).max() >= count:
            wrong = values[(values < 0) | (values >= count)][0]
            raise BatchError(f"input `{ids.input}` has id {wrong}, but {what} 0 to {count - 1}")
    for left, right in needs.aligned:
        differing = np.flatnonzero(columns.view(left).lengths != columns.view(right).lengths)
        if differing.size:
            raise BatchError(
                f"inputs `{left.input}` and `{right.input}` are combined token by token, "
                f"but their lengths differ in sample {differing[0]}"
            )
