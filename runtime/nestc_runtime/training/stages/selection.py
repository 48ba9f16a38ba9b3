"""Which keys meet an operation's condition on other batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nestc_runtime.core.indexing.backend import ABSENT
from nestc_runtime.plan import ROW_COPIES, Keys, Kind
from nestc_runtime.routing.owned import Owned, OwnedGroup, Selection
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.values import Routed, Setup


@dataclass(frozen=True)
class Neighbours:
    """The batches around an operation's own. Earlier ones are indexed, later ones only routed."""

    owned: Lease[Owned] | None
    requests: Lease[Routed]

    def places(self, batch: int, group: int, rows: Tensor) -> Tensor:
        """Each row's place among that batch's, or `ABSENT`."""
        if batch < 0:
            assert self.owned is not None, "a condition on an earlier batch declares `owned`"
            if self.owned.exists(batch) and group in self.owned.get(batch).groups:
                return self.owned.get(batch).groups[group].rows.find(rows)
        elif self.requests.exists(batch):
            return self.requests.get(batch).asked[group].distinct.find(rows)
        return torch.full_like(rows, ABSENT)

    def meets(self, keys: Keys, group: int, rows: Tensor) -> Tensor:
        return _meets(keys, {b: self.places(b, group, rows) for b in keys.batches - {0}}, rows)


def with_selections(
    setup: Setup, neighbours: Neighbours, group: int, held: OwnedGroup
) -> OwnedGroup:
    """Adds what each update, and each copy of rows, works on. Only the copies wait for a device."""
    rows, plan = held.rows.keys, setup.plan
    updates = {update.condition for update in plan.of_kind(Kind.UPDATE) if setup.training}
    copies = {copy.keys for copy in plan.of_kind(*ROW_COPIES) if group not in setup.resident}
    batches = {batch for keys in updates | copies for batch in keys.batches} - {0}
    elsewhere = {batch: neighbours.places(batch, group, rows) for batch in sorted(batches)}
    updated, copied = dict.fromkeys(updates, held.places), {}
    for keys in (keys for keys in updates if keys.batches):
        updated[keys] = held.places.where(_meets(keys, elsewhere, rows), ABSENT)
    for keys in copies:
        places = _meets(keys, elsewhere, rows).nonzero()[:, 0].contiguous()
        copied[keys] = Selection(places, rows.index_select(0, places))
    return replace(held, updated=updated, copied=copied, elsewhere=elsewhere)


def _meets(keys: Keys, places: Mapping[int, Tensor], rows: Tensor) -> Tensor:
    """Of rows of the operation's own batch, given their places in the other batches."""
    met = torch.ones_like(rows, dtype=torch.bool)
    for batch in keys.used - {0}:
        met &= places[batch] != ABSENT
    for batch in keys.unused:
        met &= places[batch] == ABSENT
    return met
