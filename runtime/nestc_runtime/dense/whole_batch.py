"""Gives a dense graph a whole batch at once, as an export or a server does."""

from collections.abc import Callable

import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.spec import Lookup, Pass


def looked_up(
    columns: Columns,
    needs: Pass,
    rows_of: Callable[[str, Tensor], Tensor],
    device: torch.device,
    attention: KernelsByShape | None = None,
) -> MicroBatch:
    """`rows_of(table, ids)` gives a table's float32 rows, for ids on the host."""

    def mirrored(lengths: Tensor) -> Lengths:
        return Lengths(lengths.to(device), lengths)

    def look_up(lookup: Lookup) -> Tensor:
        ids = columns.view(lookup.ids)
        rows = rows_of(lookup.table, ids.values).to(device)
        return Lists(mirrored(ids.lengths)).sum(rows) if lookup.pooled else rows

    return MicroBatch(
        floats={name: torch.from_numpy(x).to(device) for name, x in columns.floats.items()},
        lengths={name: mirrored(x.lengths) for name, x in columns.lists.items()},
        lookups=[look_up(lookup) for lookup in needs.lookups],
        targets=[columns.target(x).to(device) for x in needs.targets],
        places=torch.arange(columns.samples, device=device),
        step=0,
        statistics={},
        attention=attention or {},
    )
