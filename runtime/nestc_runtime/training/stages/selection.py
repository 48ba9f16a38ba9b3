"""Which keys meet an operation's condition on other batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from nestc_runtime.core.arrays import Bools, Ints
from nestc_runtime.core.keys import ABSENT, KeySet
from nestc_runtime.plan import Keys
from nestc_runtime.routing.owned import Owned
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.values import Routed


@dataclass(frozen=True)
class Neighbours:
    """The batches around an operation's own. Earlier ones are indexed, later ones only routed."""

    owned: Lease[Owned] | None
    requests: Lease[Routed]

    def places(self, batches: Iterable[int], group: int, rows: KeySet) -> dict[int, Ints]:
        """By batch, each row's place among that batch's, or `ABSENT`."""
        return {batch: self._places(batch, group, rows) for batch in batches}

    def meet(self, keys: Keys, group: int, rows: KeySet) -> Bools:
        return meet(keys, self.places(keys.batches - {0}, group, rows), len(rows.keys))

    def _places(self, batch: int, group: int, rows: KeySet) -> Ints:
        places = np.full_like(rows.keys, ABSENT)
        if batch < 0:
            assert self.owned is not None, "a condition on an earlier batch declares `owned`"
            if self.owned.exists(batch) and group in self.owned.get(batch).groups:
                return self.owned.get(batch).groups[group].rows.find(rows.keys)
        elif self.requests.exists(batch):
            ours = rows.find(self.requests.get(batch).rows_of(group))
            shared = np.flatnonzero(ours != ABSENT)
            places[ours[shared]] = shared
        return places


def meet(keys: Keys, places: Mapping[int, Ints], count: int) -> Bools:
    """Of so many rows of the operation's own batch, given their places in the other batches."""
    kept = np.ones(count, np.bool_)
    for batch in keys.used - {0}:
        kept &= places[batch] != ABSENT
    for batch in keys.unused:
        kept &= places[batch] == ABSENT
    return kept
