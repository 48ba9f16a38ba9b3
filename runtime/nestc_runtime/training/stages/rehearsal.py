"""Tries an update on copies of the rows, to find the tables that it would harm.

Only a step that has exceeded its limits comes here, so this may wait for the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nestc_runtime.core.indexing.backend import ABSENT
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.training.stages.values import Setup


def rehearse_update(
    setup: Setup,
    group: int,
    held: Rows,
    rows: Tensor,
    places: Tensor,
    arrived: tuple[Tensor, Jagged],
    scale: Tensor,
    lr: float,
    step: int,
    rounding_keys: Tensor | None,
) -> None:
    """`rows` are numbered as in the shard, and lie at `places` in `held`."""
    found, kernels, is_updated = setup.rehearsal, setup.kernels[group], places != ABSENT
    assert found is not None
    if not is_updated.any():
        return
    gradients = scale.new_empty(len(places), setup.spec.groups[group].dim)
    kernels.pool(*arrived, gradients)
    found.gradients.update(_tables(setup, group, rows[is_updated & ~_are_finite(gradients)]))
    copies = Rows(*(x.index_select(0, places.clamp(min=0)) for x in held))
    were_finite = _are_finite(*copies)
    among_copies = setup.device.indexing.arange(len(places)).where(is_updated, ABSENT)
    kernels.update(copies, among_copies, *arrived, scale, lr, step, rounding_keys)
    found.updates.update(_tables(setup, group, rows[were_finite & ~_are_finite(*copies)]))


def _are_finite(*columns: Tensor) -> Tensor:
    return torch.cat([x.isfinite() for x in columns], dim=1).all(1)


def _tables(setup: Setup, group: int, rows: Tensor) -> Iterator[str]:
    """Those that hold any of these rows."""
    for table in setup.spec.groups[group].tables:
        span = setup.placement.local_rows[table.name]
        its = rows if table.rows is None else rows[(span.start <= rows) & (rows < span.stop)]
        if len(its):
            yield f"table `{table.name}`"
