"""TorchRec's batches and names, recognized by their form so that TorchRec need not be installed."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.errors import BatchError

_TABLE_WEIGHT = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+\.weight)")


@runtime_checkable
class JaggedTensor(Protocol):
    """That class, or with `keys()` a `KeyedJaggedTensor`."""

    def values(self) -> Tensor: ...

    def lengths(self) -> Tensor: ...


class Feature(NamedTuple):
    """A copy of one feature of a jagged tensor, whose lengths are known to fit its values."""

    values: Any
    starts: Tensor
    longest: int


Copy = Callable[[str, Tensor], Any]


def table_weight_name(name: str, own: Collection[str]) -> str:
    """`users.weight` for `sparse.embedding_bags.users.weight`. Any other name stays as it is."""
    found = _TABLE_WEIGHT.fullmatch(str(name))
    return found[1] if found and name not in own and found[1] in own else name


def unpacked(batch: object, inputs: Collection[str], copy: Copy) -> object:
    """The batch with each jagged feature under its own name. `copy` takes all of one's values."""
    entries = {"": batch} if _is_keyed(batch) else batch
    if not isinstance(entries, Mapping) or all(map(_is_plain, entries.values())):
        return batch
    plain: dict[str, object] = {}
    for key, entry in entries.items():
        for name, value in _features(key, entry, inputs, copy):
            if name in plain and name in inputs:
                raise BatchError(f"the batch has input `{name}` twice")
            plain[name] = value
    return plain


def _is_plain(value: object) -> bool:
    """Spares most batches the check against a protocol, which is slow."""
    return isinstance(value, Tensor | tuple | list)


def _is_keyed(value: object) -> bool:
    return hasattr(value, "lengths") and hasattr(value, "keys") and isinstance(value, JaggedTensor)


def _features(
    key: str, entry: object, inputs: Collection[str], copy: Copy
) -> Iterator[tuple[str, object]]:
    if _is_plain(entry) or not isinstance(entry, JaggedTensor):
        yield key, entry
        return
    names: Sequence[str] = entry.keys() if hasattr(entry, "keys") else [key]
    weights = getattr(entry, "weights_or_none", lambda: None)()
    weighted = [name for name in names if weights is not None and f"{name}_weights" in inputs]
    if not (weighted or any(name in inputs for name in names)):
        yield from ((name, None) for name in names)
        return
    features = list(_split(entry, names, copy))
    yield from zip(names, features, strict=True)
    if weights is not None:
        yield from _weights_of(entry, weights, zip(names, features, strict=True), weighted)


def _weights_of(
    jagged: JaggedTensor,
    weights: Tensor,
    features: Iterable[tuple[str, Feature]],
    wanted: Collection[str],
) -> Iterator[tuple[str, Feature]]:
    """The input `NAME_weights` of each wanted feature. The others' weights are passed over."""
    what, count = f"the {type(jagged).__name__}", len(jagged.values())
    if not wanted:
        raise BatchError(
            f"{what} has weights, which no input takes; those of a feature NAME need "
            "`input NAME_weights : floats(max = n)`"
        )
    if weights.numel() != count:
        raise BatchError(f"{what} has {count} values, but {weights.numel()} weights")
    flat, start = weights.float().numpy(force=True).reshape(count), 0
    for name, feature in features:
        stop = start + len(feature.values)
        if name in wanted:
            yield f"{name}_weights", feature._replace(values=flat[start:stop].copy())
        start = stop


def _split(jagged: JaggedTensor, names: Sequence[str], copy: Copy) -> Iterator[Feature]:
    what = f"the {type(jagged).__name__} of `{names[0]}`"
    starts, counts, longest = checked_lengths(jagged, len(names), what)
    whole = copy(names[0], jagged.values())
    is_tensor = isinstance(whole, Tensor)
    parts = whole.split_with_sizes(counts) if is_tensor else np.split(whole, np.cumsum(counts))[:-1]
    return map(Feature, parts, starts, longest)


def checked_lengths(
    jagged: JaggedTensor, keys: int, what: str
) -> tuple[Tensor, list[int], list[int]]:
    """For each key: where its lists begin, how many values it has, and its longest list."""
    values, lengths = jagged.values(), jagged.lengths()
    if _has_variable_batch(jagged) or lengths.numel() % keys:
        raise BatchError(f"{what} must have the same number of samples for every key")
    by_key = lengths.numpy(force=True).reshape(keys, lengths.numel() // keys)
    if by_key.dtype.kind not in "iu" or by_key.min(initial=0) < 0:
        raise BatchError(f"{what} must have lengths that are whole numbers, and not negative")
    starts = np.empty((keys, by_key.shape[1] + 1), np.int64)
    starts[:, 0], starts[:, 1:] = 0, by_key
    counts = np.add.accumulate(starts, axis=1, out=starts)[:, -1].tolist()
    longest = by_key.max(1, initial=0).tolist()
    if sum(counts) != len(values) or max(longest) > len(values):
        raise BatchError(f"{what} has {len(values)} values, but lengths that sum to {sum(counts)}")
    return torch.from_numpy(starts), counts, longest


def _has_variable_batch(jagged: object) -> bool:
    """TorchRec calls any strides that were given explicitly variable, even equal ones."""
    if not getattr(jagged, "variable_stride_per_key", bool)():
        return False
    deduplicated = getattr(jagged, "inverse_indices_or_none", lambda: None)() is not None
    return deduplicated or len(set(getattr(jagged, "stride_per_key", list)())) != 1
