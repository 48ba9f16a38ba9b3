"""For `admit_after`: how many training steps have used each id of a dynamic table."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.spec import Group
from nestc_runtime.tables.dynamic import DynamicStore
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.rows import empty_rows

# A plan may update and write back some of a step's keys after those of later steps.
_STEPS_OUT_OF_ORDER = 64


class Admission:
    """The counters are a dynamic table of width 1, and so are evicted as rows are.

    A step counts an id where it updates its row, so the proof's order of those updates is theirs.
    An admitted id keeps its counter, since its row may not have been written back yet.
    """

    def __init__(self, group: Group, rows: DynamicStore) -> None:
        self._needed, self._rows = group.tables[0].admit_after, rows
        self._group = replace(group, dim=1, state=(), dtype="fp32", store="memory")
        self._counters = DynamicStore(self._group, cast(GroupKernels, _Copy()), _STEPS_OUT_OF_ORDER)

    def use(self, ids: Ints, step: int, commits: bool) -> NDArray[np.bool_]:
        """Which of a step's ids it updates. It counts as a use of each only if it `commits`."""
        uses = np.minimum(self._uses(ids, step) + 1, self._needed)
        uses[self._rows.holds(ids, step)] = self._needed  # a row that was loaded has no counter
        if commits:
            self._counters.write(ids, self._as_rows(uses), np.arange(len(ids)), step)
        return cast(NDArray[np.bool_], uses == self._needed)

    def has_admitted(self, ids: Ints, step: int) -> NDArray[np.bool_]:
        return self._uses(ids, step) >= self._needed

    def waiting(self, step: int) -> dict[str, Tensor]:
        """The `ids` that have no row yet, with their `uses` and the step that `last_used` each."""
        ids = self._counters.ids(step)
        ids = ids[~self.has_admitted(ids, step)]
        last_used = self._counters.last_used(ids, step)
        columns = {"ids": ids, "uses": self._uses(ids, step), "last_used": last_used}
        return {name: torch.from_numpy(column) for name, column in columns.items()}

    def restore(self, ids: Ints, uses: Ints, last_used: Ints, step: int) -> None:
        """An id that waited for more uses than this table needs gets its row at the next."""
        counts = self._as_rows(np.minimum(uses, self._needed - 1))
        self._counters.put(ids, counts, np.arange(len(ids)), last_used, step)

    def clear(self, step: int, but_waiting: bool) -> None:
        kept = self.waiting(step)["ids"].numpy() if but_waiting else np.empty(0, np.int64)
        self._counters.keep_only(kept)

    def _uses(self, ids: Ints, step: int) -> Ints:
        counts = empty_rows(self._group, len(ids))
        counts.weights.zero_()
        self._counters.read(ids, counts, np.arange(len(ids)), step)
        return counts.weights.numpy()[:, 0].astype(np.int64)

    def _as_rows(self, uses: Ints) -> Rows:
        counts = empty_rows(self._group, len(uses))
        counts.weights.numpy()[:, 0] = uses
        return counts


class _Copy:
    """The one kernel that a store needs."""

    def copy(self, source: Rows, index: Tensor, target: Rows, target_index: Tensor) -> None:
        target.weights[target_index] = source.weights[index]
