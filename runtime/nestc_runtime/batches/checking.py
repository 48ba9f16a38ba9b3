"""Checks a user's batch against the program's inputs."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.batches.derived import with_derived
from nestc_runtime.batches.snapshots import Array, NestedSnapshot, Snapshot
from nestc_runtime.batches.torchrec import Feature
from nestc_runtime.core.arrays import Floats, Ints, starts_of
from nestc_runtime.core.hashing import bucket
from nestc_runtime.core.indexing.backend import TORCH, IndexBackend, index_kernel
from nestc_runtime.core.jagged import Jagged, cumulative
from nestc_runtime.errors import BatchError
from nestc_runtime.spec import Input, Pass, Spec

_Value = Array | tuple[Array, ...] | Feature


def checked(batch: Snapshot, spec: Spec, needs: Pass, backend: IndexBackend = TORCH) -> Columns:
    """For work on the host, where looking at every id needs no wait."""
    columns = columns_of(batch, spec, needs, backend)
    check_id_ranges(columns, spec, needs)
    return columns


def columns_of(batch: Snapshot, spec: Spec, needs: Pass, backend: IndexBackend) -> Columns:
    """Checks all but the ids themselves, which `backend` cuts to their `max` and hashes."""
    floats, lists, counts, too_long = {}, {}, {}, []
    for declared in spec.inputs_of(needs):
        name, value = declared.name, batch.get(declared.name)
        if value is None:
            nearest = difflib.get_close_matches(name, [k for k in batch if batch[k] is None], n=1)
            hint = f"; is it `{nearest[0]}`?" if nearest else ""
            raise BatchError(f"the batch has no input `{name}`{hint}")
        if declared.kind in ("float", "floats"):
            floats[name] = _floats(declared, value)
            counts[name] = len(floats[name])
        else:
            lists[name], longest = _lists(declared, value)
            counts[name] = lists[name].size
            if longest > declared.size:
                too_long.append(declared)
    nested = batch.nested if isinstance(batch, NestedSnapshot) else None
    columns = Columns(_common_count(counts), floats, lists, nested=nested).to(backend)
    _check_labels(floats, lists, needs)
    lists = dict(columns.lists)
    for each in too_long:
        lists[each.name] = lists[each.name].last(each.kept(lists[each.name].lengths), backend)
    columns = replace(columns, lists=lists | _hashed(lists, spec, backend))
    _check_alignment(columns, needs)
    return with_derived(columns, needs.derived)


def no_samples(spec: Spec, needs: Pass, backend: IndexBackend) -> Columns:
    """The batch of a rank whose batches have run out."""
    inputs = spec.inputs_of(needs)
    floats = {
        i.name: np.empty((0, i.size), np.float32) for i in inputs if i.kind in ("float", "floats")
    }
    lists = {i.name: Jagged.cat([]) for i in inputs if i.name not in floats}
    lists |= {each.name: Jagged.cat([]) for each in needs.derived}
    return Columns(0, floats, lists).to(backend)


def check_id_ranges(columns: Columns, spec: Spec, needs: Pass) -> None:
    """This waits for a device, so a step calls it only to word a fault that the device found."""
    rows = {table.name: table.rows for group in spec.groups for table in group.tables}
    bounds = [(x.ids, rows[x.table], f"table `{x.table}` has rows") for x in needs.lookups]
    bounds += [(x.ids, x.classes, "the classes are") for x in needs.targets]
    for ids, count, what in bounds:
        if count is None or ids.input not in columns.lists:
            continue
        values = columns.view(ids).values.cpu().numpy()
        if values.size and values.view(np.uint64).max() >= count:
            wrong = values[(values < 0) | (values >= count)][0]
            raise BatchError(f"input `{ids.input}` has id {wrong}, but {what} 0 to {count - 1}")


def _common_count(counts: Mapping[str, int]) -> int:
    first, samples = next(iter(counts.items()), ("", 0))
    for name, count in counts.items():
        if count != samples:
            raise BatchError(f"input `{first}` has {samples} samples, but `{name}` has {count}")
    return samples


def _floats(declared: Input, value: _Value) -> Floats:
    width, row = (1, "token") if declared.is_list else (declared.size, "sample")
    with np.errstate(over="ignore"):
        floats = np.asarray(_shaped(declared.name, value, width), np.float32)
    floats = floats.reshape(len(floats), width)
    if declared.missing is not None:
        floats = np.where(np.isnan(floats), np.float32(declared.missing), floats)
    if not np.isfinite(floats).all():
        sample, column = np.argwhere(~np.isfinite(floats))[0]
        found = floats[sample, column]
        hint = "; declare `missing = VALUE` to replace it" if np.isnan(found) else ""
        raise BatchError(f"input `{declared.name}` has {found} in {row} {sample}{hint}")
    return floats


def _check_labels(floats: Mapping[str, Floats], lists: Mapping[str, Jagged], needs: Pass) -> None:
    def floats_of(name: str) -> Floats:
        if name in floats:
            return floats[name]
        return lists[name].values.numpy().astype(np.int32).view(np.float32)[:, None]

    for label in needs.labels:
        values, row = floats_of(label.input), "sample" if label.input in floats else "token"
        wrong = (values < 0) | (values > 1)
        if label.mask:
            if (label.mask in floats) != (row == "sample"):
                continue  # one is repeated over the other's tokens
            mask = floats_of(label.mask)
            wrong &= mask != 0 if len(mask) == len(values) else False
        if wrong.any():
            sample, column = np.argwhere(wrong)[0]
            raise BatchError(
                f"input `{label.input}` has {values[sample, column]!s} in {row} {sample}, but a "
                f"label must be from 0 to 1; compare it, as in `{label.input} > 0`, or use a `mask`"
            )


def _lists(declared: Input, value: _Value) -> tuple[Jagged, int]:
    """The lists, and the length of the longest."""
    name = declared.name
    if declared.kind == "id":
        values = _ids(name, _single_ids(name, value))
        return Jagged(values, torch.arange(values.numel() + 1)), 1
    if declared.padding is not None and not isinstance(value, tuple) and value.ndim == 2:
        value = value.reshape(-1), np.full(len(value), value.shape[1])
    if not (isinstance(value, Feature) or (isinstance(value, tuple) and len(value) == 2)):
        items = "ids" if declared.kind == "ids" else "floats"
        raise BatchError(f"input `{name}` is a list of {items}, so it must be (values, lengths)")
    given = value[0] if declared.kind == "ids" else _floats(declared, value[0]).view(np.int32)
    values = _ids(name, given)
    _, starts, longest = value if isinstance(value, Feature) else _feature(name, values, value[1])
    lists = Jagged(values, starts)
    return lists if declared.padding is None else _unpadded(lists, declared.padding), longest


def _feature(name: str, values: Tensor, given: Array) -> Feature:
    lengths = _integers(name, given)
    count, starts = values.numel(), starts_of(lengths)
    longest = lengths.view(np.uint64).max(initial=0)
    if longest > count:
        raise BatchError(f"input `{name}` has lengths outside 0 to its {count} values")
    if starts[-1] != count:
        raise BatchError(f"input `{name}` has {count} values, but lengths that sum to {starts[-1]}")
    return Feature(values, torch.from_numpy(starts), int(longest))


def _unpadded(lists: Jagged, padding: int) -> Jagged:
    """The host needs the new lengths, so for ids that are on a device already, this waits."""
    kept = lists.values != padding
    return Jagged(lists.values[kept], cumulative(kept.cpu())[lists.starts])


def _single_ids(name: str, value: _Value) -> _Value:
    """TorchRec gives even these as lists."""
    if isinstance(value, Feature):
        values, is_single = value.values, value.longest <= 1
        is_single &= len(values) == value.starts.numel() - 1
    elif isinstance(value, tuple) and len(value) == 2:
        values, lengths = value
        is_single = values.shape[:1] == lengths.shape[:1] and not (lengths != 1).any()
    else:
        return value
    if not is_single:
        raise BatchError(f"input `{name}` is one id a sample; to give lists, declare it `ids`")
    return cast(Array, values)


def _ids(name: str, value: _Value) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(_integers(name, value))
    if value.ndim == 1 and value.dtype is torch.int64:
        return value
    return cast(Tensor, _shaped(name, value, 1)).flatten().long()


def _integers(name: str, value: _Value) -> Ints:
    array = np.asarray(_shaped(name, value, 1))
    if array.dtype.kind == "f" and array.size:
        raise BatchError(f"input `{name}` must be integers, not {array.dtype}")
    return array.ravel().astype(np.int64, copy=False)


def _shaped(name: str, value: _Value, width: int) -> Array:
    wanted = "[B]" if width == 1 else f"[B, {width}]"
    if isinstance(value, tuple):
        raise BatchError(f"input `{name}` must be one tensor of shape {wanted}")
    shape = tuple(value.shape)
    if shape[1:] != (width,) and not (len(shape) == 1 and (width == 1 or not shape[0])):
        raise BatchError(f"input `{name}` must have shape {wanted}, not {list(shape)}")
    return value


def _hashed(lists: Mapping[str, Jagged], spec: Spec, backend: IndexBackend) -> dict[str, Jagged]:
    """The inputs that have a `hash`, all in one launch."""
    buckets = {each.name: each.hash for each in spec.inputs if each.hash and each.name in lists}
    if not buckets:
        return {}
    ids, sizes = [lists[name].values for name in buckets], [len(lists[n].values) for n in buckets]
    edges = torch.from_numpy(starts_of(np.array(sizes)))
    edges, counts = backend.upload([edges, torch.tensor(list(buckets.values()))])
    whole = torch.cat(ids)
    backend.run(_hash, len(whole), whole, backend.segment_ids(edges, len(whole)), counts)
    pieces = zip(buckets, whole.split_with_sizes(sizes), strict=True)
    return {name: Jagged(values, lists[name].starts) for name, values in pieces}


@index_kernel
def _hash(i: Tensor, ids: Tensor, inputs: Tensor, buckets: Tensor) -> None:
    ids[i] = bucket(ids[i], buckets[inputs[i]])


def _check_alignment(columns: Columns, needs: Pass) -> None:
    for left, right in needs.aligned:
        if len(differing := (columns.lengths(left) != columns.lengths(right)).nonzero()):
            raise BatchError(
                f"inputs `{left.input}` and `{right.input}` are combined token by token, "
                f"but their lengths differ in sample {int(differing[0])}"
            )
