"""What `batches/` does to a batch, in operations on tensors that hold for any sizes.

A trace has no Python to raise an error, so each check is a `Require` in the graph itself.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nestc_runtime.batches.derived import DERIVATIONS
from nestc_runtime.core.hashing import bucket
from nestc_runtime.core.jagged import Jagged, cumulative
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.export.tables import ANY_COUNT, FixedTable
from nestc_runtime.spec import Derived, Ids, Input, Lookup, Spec, Target

Require = Callable[[Tensor, Tensor, str], Tensor]
"""`require(values, holds, message)` gives the values, or fails the run unless all of `holds`."""


def lengths_of(name: str) -> str:
    """The name of a list's second tensor. No name in a program has a dot."""
    return f"{name}.lengths"


def example_batch(spec: Spec, samples: int, tokens: int) -> dict[str, Tensor]:
    """The graph's inputs in order, each with its type and shape. A list has `tokens` a sample."""
    batch = {}
    for declared in spec.inputs_of(spec.predict):
        dtype = torch.int64 if declared.kind in ("id", "ids") else torch.float32
        width = (declared.size,) if declared.kind == "floats" else ()
        count = samples * tokens if declared.is_list else samples
        batch[declared.name] = torch.zeros(count, *width, dtype=dtype)
        if declared.is_list:
            batch[lengths_of(declared.name)] = torch.full((samples,), tokens)
    return batch


def samples_in(spec: Spec, batch: Mapping[str, Tensor]) -> int:
    return batch[_by_sample(spec.inputs_of(spec.predict)[0])].shape[0]


class _Column(NamedTuple):
    values: Tensor
    lists: Lists | None = None  # with none, there is one value a sample


class GraphInputs:
    """One call's inputs: checked, cut to their `max` and hashed, with the derived ids."""

    def __init__(self, spec: Spec, batch: Mapping[str, Tensor], require: Require) -> None:
        self._needs, self._require = spec.predict, require
        self._inputs = {each.name: each for each in spec.inputs_of(spec.predict)}
        batch = self._of_one_size(batch)
        values = {name: self._finite(each, batch[name]) for name, each in self._inputs.items()}
        lists = {
            name: self._unpadded(each, values[name], batch[lengths_of(name)])
            for name, each in self._inputs.items()
            if each.is_list
        }
        self._columns = {Ids(name): _Column(x) for name, x in values.items() if name not in lists}
        kept = {
            name: self._inputs[name].kept(x.starts[1:] - x.starts[:-1]) for name, x in lists.items()
        }
        for name, lengths in self._aligned(kept).items():
            whole = lists[name]
            self._columns[Ids(name)] = _slices(whole.values, whole.starts[1:] - lengths, lengths)
        self._hash()
        for derived in self._needs.derived:
            self._columns[Ids(derived.name)] = self._derived(derived)

    def looked_up(self, table: Callable[[str], FixedTable], samples: int) -> MicroBatch:
        whole = {ids.input: x for ids, x in self._columns.items() if ids == Ids(ids.input)}
        floats = [name for name, x in self._inputs.items() if x.kind in ("float", "floats")]
        lengths = {name: x.lists.lengths for name, x in whole.items() if x.lists}
        return MicroBatch(
            floats={name: _with_width(whole[name].values) for name in floats},
            lengths={name: Lengths(x, x) for name, x in lengths.items()},
            lookups=[self._rows(lookup, table(lookup.table)) for lookup in self._needs.lookups],
            targets=[self._target(target) for target in self._needs.targets],
            places=torch.arange(samples),
            step=0,
            statistics={},
        )

    def _of_one_size(self, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """ONNX would broadcast one sample. The trace takes the sizes for equal, so this counts."""
        names = [_by_sample(each) for each in self._inputs.values()]
        columns = (_with_width(batch[name])[:, 0] for name in names)
        counts = torch.stack([torch.ones_like(x, dtype=torch.int64).sum() for x in columns])
        problem = "the inputs differ in their number of samples"
        # Guarding the first input and all lengths makes this fail before anything else can.
        early = {names[0], *(name for name in names if name not in self._inputs)}
        equal = counts == counts[0]
        return {k: self._require(x, equal, problem) if k in early else x for k, x in batch.items()}

    def _finite(self, declared: Input, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        if declared.missing is not None:
            values = values.masked_fill(values.isnan(), declared.missing)
        problem = f"input `{declared.name}` is NaN or infinite"
        return self._require(values, values.isfinite(), problem)

    def _unpadded(self, declared: Input, values: Tensor, lengths: Tensor) -> Jagged:
        count = len(values)
        fits = torch.cat([(lengths >= 0) & (lengths <= count), lengths.sum(0, True) == count])
        problem = f"input `{declared.name}` has lengths that do not fit its values"
        lists = Jagged.from_lengths(values, self._require(lengths, fits, problem))
        if declared.padding is None:
            return lists
        kept = values != declared.padding
        return Jagged(values[kept.nonzero()[:, 0]], cumulative(kept.long())[lists.starts])

    def _aligned(self, lengths: dict[str, Tensor]) -> dict[str, Tensor]:
        """The lists' lengths, checked where the program combines two of them token by token."""
        tokens = {each.name: each.tokens for each in self._needs.derived if each.tokens}

        def measured(ids: Ids) -> tuple[str, Tensor]:
            derived = tokens.get(ids.input)
            name, whole = measured(derived) if derived else (ids.input, lengths[ids.input])
            return name, _trimmed(whole, ids)

        for pair in self._needs.aligned:
            (left, ours), (right, theirs) = map(measured, pair)
            problem = f"inputs `{left}` and `{right}` go together, but their lengths differ"
            for name in (left, right):
                lengths[name] = self._require(lengths[name], ours == theirs, problem)
        return lengths

    def _hash(self) -> None:
        """The single ids go together, since a hash is some thirty operations."""
        hashed = {Ids(name): each.hash for name, each in self._inputs.items() if each.hash}
        single = {ids: n for ids, n in hashed.items() if not self._columns[ids].lists}
        if single:
            keys = torch.stack([self._columns[ids].values for ids in single])
            buckets = bucket(keys, keys.new_tensor(list(single.values()))[:, None])
            self._columns |= zip(single, map(_Column, buckets.unbind()), strict=True)
        for ids in (ids for ids in hashed if ids not in single):
            values, lists = self._columns[ids]
            self._columns[ids] = _Column(bucket(values, hashed[ids]), lists)

    def _view(self, ids: Ids) -> _Column:
        if ids not in self._columns:
            values, lists = self._columns[Ids(ids.input)]
            assert lists
            lengths = _trimmed(lists.lengths, ids)
            firsts = lists.starts + ids.drop_first
            if ids.last:
                firsts, lengths = firsts + lengths - 1, lengths.clamp(max=1)
            self._columns[ids] = _slices(values, firsts, lengths)
        return self._columns[ids]

    def _numbers(self, ids: Ids) -> Tensor:
        """As `Columns.classes`: the last of an empty list reads as 0."""
        values, lists = self._view(ids)
        if not (lists and ids.last):
            return values
        return torch.cat([values.new_zeros(1), values])[lists.lengths.cumsum(0) * lists.lengths]

    def _derived(self, derived: Derived) -> _Column:
        lists = self._view(derived.tokens).lists if derived.tokens else None

        def source(ids: Ids) -> Tensor:
            values = self._numbers(ids).flatten()
            return values[lists.owners] if lists and ids in derived.repeated else values

        derive, sources = DERIVATIONS[derived.call.name], list(map(source, derived.sources))
        return _Column(derive(sources, ANY_COUNT, **derived.call.options), lists)

    def _rows(self, lookup: Lookup, table: FixedTable) -> Tensor:
        ids, lists = self._view(lookup.ids)
        ids = self._within(ids, lookup.ids, table.table.rows, f"table `{lookup.table}` has rows")
        rows: Tensor = table(ids)
        return lists.sum(rows) if lists and lookup.pooled else rows

    def _target(self, target: Target) -> Tensor:
        values = self._numbers(target.ids)
        if target.floats:
            return _with_width(values)
        return self._within(values, target.ids, target.classes, "the classes are")

    def _within(self, values: Tensor, ids: Ids, count: int | None, what: str) -> Tensor:
        """Indexing alone would read a negative id from the table's end."""
        declared = self._inputs.get(ids.input)
        if count is None or (declared and declared.hash and declared.hash <= count):
            return values
        problem = f"input `{ids.input}` has an id out of range: {what} 0 to {count - 1}"
        return self._require(values, (values >= 0) & (values < count), problem)


def _by_sample(declared: Input) -> str:
    """The input's tensor that has a row for each sample."""
    return lengths_of(declared.name) if declared.is_list else declared.name


def _trimmed(lengths: Tensor, ids: Ids) -> Tensor:
    return (lengths - (ids.drop_first + ids.drop_last)).clamp(min=0)


def _slices(values: Tensor, firsts: Tensor, lengths: Tensor) -> _Column:
    lists = Lists(lengths)
    return _Column(values[firsts[lists.owners] + lists.positions], lists)


def _with_width(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.unsqueeze(1)
