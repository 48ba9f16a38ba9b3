"""What changed between two exports of one run. Both are whole weights, by their saved names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nestc_runtime.export.tables import tables_in
from nestc_runtime.spec import Spec


def changes_between(
    spec: Spec, old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The dense weights, and for each table the `ids` and `weight` of its new or changed rows.

    A dynamic table also has the ids that were `evicted`.
    """
    changes = dict(new)
    for table in tables_in(spec, new):
        ids, weight = f"{table.name}.ids", f"{table.name}.weight"
        if table.rows is None:
            stays = torch.isin(old[ids], new[ids])
            changes[f"{table.name}.evicted"] = old[ids][~stays]
            differs = ~torch.isin(new[ids], old[ids])
            known = differs.logical_not()  # both are sorted by id, so these rows pair up
            differs[known] = (new[weight][known] != old[weight][stays]).any(1)
            changes[ids] = new[ids][differs]
        else:
            differs = (new[weight] != old[weight]).any(1)
            changes[ids] = differs.nonzero()[:, 0]
        changes[weight] = new[weight][differs]
    return changes
