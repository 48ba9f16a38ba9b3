"""Counts the ids of some batches, for the simulator."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.columns import Columns
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.core.arrays import Ints, joined
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.job.tasks import Survey, TableSurvey
from nestc_runtime.routing.clustering import split
from nestc_runtime.spec import Spec

MAX_IDS = 4_000_000
MAX_BATCHES = 256
_CLUSTERED_IDS = 100_000  # clustering is tried on batches that hold this many, and on three or more
_MICRO_BATCHES = (2, 3, 4, 6, 8, 12, 16, 32)

Uses = Mapping[str, Sequence[Jagged]]
"""By table: the ids that each of its inputs looks up."""


def survey(spec: Spec, batches: Iterable[object]) -> Survey:
    """Each batch is one worker's share of a step."""
    names, read, ids = {declared.name for declared in spec.inputs}, [], 0
    for batch in batches:
        read.append(columns := checked(snapshot(batch, names), spec, spec.train))
        ids += sum(len(lists.values) for lists in columns.lists.values())
        if ids >= MAX_IDS or len(read) == MAX_BATCHES:
            break
    samples, uses = sum(each.samples for each in read), [_uses(spec, each) for each in read]
    lengths = {n: sum(len(x.lists[n].values) for x in read) / samples for n in read[0].lists}
    some = list(zip(read, uses, strict=True))[: max(3, _CLUSTERED_IDS * len(read) // max(ids, 1))]
    parts = {n: [_parts(spec, *batch, n) for batch in some] for n in _MICRO_BATCHES}
    tables = {}
    for table in uses[0]:
        ends = {n: _ends([use[table] for use in uses], found, n) for n, found in parts.items()}
        tables[table] = TableSurvey(
            _frequencies(joined(lists.values.numpy() for use in uses for lists in use[table])),
            {n: first for n, (first, _) in ends.items()},
            {n: last for n, (_, last) in ends.items()},
        )
    return Survey(samples, lengths, tables)


def _uses(spec: Spec, columns: Columns) -> Uses:
    """An input that a table is given twice, as `past` and `next` are, counts once."""
    longest: dict[str, dict[str, Jagged]] = defaultdict(dict)
    for lookup in spec.train.lookups:
        if (name := lookup.ids.input) in columns.lists:
            views = columns.view(lookup.ids), longest[lookup.table].get(name)
            longest[lookup.table][name] = max(filter(None, views), key=lambda x: len(x.values))
    return {table: list(views.values()) for table, views in longest.items()}


def _frequencies(ids: Ints) -> dict[int, int]:
    counts, keys = np.unique(np.unique(ids, return_counts=True)[1], return_counts=True)
    return dict(zip(counts.tolist(), keys.tolist(), strict=True))


def _parts(spec: Spec, columns: Columns, uses: Uses, micro_batches: int) -> Ints:
    """Each sample's micro-batch, once they are clustered."""
    keys = [
        Jagged(lists.values * len(uses) + table, lists.starts)
        for table, views in enumerate(uses.values())
        for lists in views
    ]
    order, cuts = split(columns.samples, spec.sample_group, micro_batches, keys)
    parts = np.repeat(np.arange(micro_batches), np.diff(cuts))
    return parts if order is None else parts[np.argsort(order)]


def _ends(
    batches: Sequence[Sequence[Jagged]], parts: Sequence[Ints], micro_batches: int
) -> tuple[list[float], list[float]]:
    """The share of a table's keys that each micro-batch is the first to use, and the last."""
    counts = np.zeros((2, micro_batches))
    for views, part_of_sample in zip(batches, parts, strict=False):
        keys, key_of_use = np.unique(joined(x.values.numpy() for x in views), return_inverse=True)
        part_of_use = joined(np.repeat(part_of_sample, x.lengths.numpy()) for x in views)
        for row, pick, start in ((0, np.minimum, micro_batches), (1, np.maximum, 0)):
            chosen = np.full(len(keys), start)
            pick.at(chosen, key_of_use, part_of_use)
            counts[row] += np.bincount(chosen, minlength=micro_batches)
    first, last = (counts / max(counts[0].sum(), 1)).tolist()
    return first, last
