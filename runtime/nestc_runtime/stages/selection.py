"""Which keys meet an operation's condition on earlier batches."""

import numpy as np

from nestc_runtime.arrays import Bools, Ints
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.plan import Keys
from nestc_runtime.tables.keys import ABSENT
from nestc_runtime.tables.owned import Owned


def meet(keys: Keys, owned: Lease[Owned], group: int, rows: Ints) -> Bools:
    """The rows are taken to be of the operation's own batch."""
    kept = np.ones(len(rows), np.bool_)
    for batches, is_used in ((keys.used - {0}, True), (keys.unused, False)):
        for batch in batches:
            kept &= (places_in(owned, batch, group, rows) != ABSENT) == is_used
    return kept


def places_in(owned: Lease[Owned], batch: int, group: int, rows: Ints) -> Ints:
    if owned.exists(batch) and group in owned.get(batch).groups:
        return owned.get(batch).groups[group].rows.find(rows)
    return np.full_like(rows, ABSENT)
