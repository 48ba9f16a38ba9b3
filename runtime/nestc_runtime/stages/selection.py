"""Which keys meet an operation's condition on earlier batches."""

from collections.abc import Iterable, Mapping

import numpy as np

from nestc_runtime.arrays import Bools, Ints
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.plan import Keys
from nestc_runtime.tables.keys import ABSENT
from nestc_runtime.tables.owned import Owned


def places_in(
    batches: Iterable[int], owned: Lease[Owned], group: int, rows: Ints
) -> dict[int, Ints]:
    """By batch, each row's place among that batch's, or `ABSENT`."""
    return {
        batch: owned.get(batch).groups[group].rows.find(rows)
        if owned.exists(batch) and group in owned.get(batch).groups
        else np.full_like(rows, ABSENT)
        for batch in batches
    }


def meet(keys: Keys, places: Mapping[int, Ints], count: int) -> Bools:
    """Of so many rows of the operation's own batch, given their places in the earlier ones."""
    kept = np.ones(count, np.bool_)
    for batch in keys.used - {0}:
        kept &= places[batch] != ABSENT
    for batch in keys.unused:
        kept &= places[batch] == ABSENT
    return kept
