"""From a loader's batch to the program's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.nested import KeyedLists, NestedBatch
from nestc_runtime.batches.snapshots import NestedSnapshot
from nestc_runtime.batches.torchrec import Feature
from nestc_runtime.errors import BatchError
from nestc_runtime.model.torchrec.tables import CHANGED_IDS, LONGEST_LIST, Embeddings


class FeatureReader:
    """A feature that the batch lacks reads as empty lists, since the model may never ask for it."""

    def __init__(self, embeddings: Embeddings, count: Callable[[Any], object] | None) -> None:
        self._inputs, self._count = embeddings.inputs, count
        self.seen = torch.zeros(2, dtype=torch.int64)
        """How many ids and how many lists the first batch with any samples had."""
        rows = {table.name: len(table.weight) for table in embeddings.tables}
        self._smallest: dict[str, tuple[int, str]] = {}  # of the tables that read each feature
        for layer in sorted(embeddings.layers, key=lambda layer: -rows[layer.table]):
            self._smallest |= dict.fromkeys(layer.features, (rows[layer.table], layer.table))

    def __call__(self, batch: object) -> NestedSnapshot:
        nested = NestedBatch.of(batch, self._count)
        _ = nested.terms  # so that a fault in `count` is this batch's
        zeros = torch.zeros(nested.samples + 1, dtype=torch.int64)
        nothing = Feature(np.empty(0, np.int64), zeros, 0)
        snapshot = NestedSnapshot(dict.fromkeys(self._inputs.values(), nothing), nested)
        for feature in self._inputs.keys() & nested.features.keys():
            (ids, starts), *others = (_lists(*place) for place in nested.features[feature])
            if not all(ids.equal(x) and starts.equal(y) for x, y in others):
                raise BatchError(
                    f"the batch has two different features named `{feature}`\nhelp: give each its "
                    "own key, and list both in the table's `feature_names`"
                )
            longest = int(np.diff(starts.numpy()).max(initial=0))
            self._check(feature, ids, longest)
            snapshot[self._inputs[feature]] = Feature(ids.long().numpy(), starts, longest)
        if not self.seen[1]:
            ids_seen = sum(len(feature.values) for feature in snapshot.values())
            self.seen = torch.tensor([ids_seen, len(snapshot) * nested.samples])
        return snapshot

    def _check(self, feature: str, ids: Tensor, longest: int) -> None:
        if not len(ids):
            return
        if ids.ndim != 1 or ids.dtype not in (torch.int32, torch.int64):
            raise BatchError(f"feature `{feature}` must be int32 or int64 ids, not {ids.dtype}")
        if longest > LONGEST_LIST:
            raise BatchError(f"feature `{feature}` has a list of over {LONGEST_LIST:,} ids")
        (rows, table), values = self._smallest[feature], ids.numpy()
        if values.view(f"u{values.itemsize}").max() >= min(rows, np.iinfo(values.dtype).max + 1):
            wrong = next(x for x in values.tolist() if not 0 <= x < rows)
            raise BatchError(
                f"feature `{feature}` has id {wrong}, but table `{table}` has rows 0 to "
                f"{rows - 1}, and {CHANGED_IDS}"
            )


def _lists(lists: KeyedLists, key: int) -> tuple[Tensor, Tensor]:
    return lists.values[lists.spans[key]], lists.starts[key]
