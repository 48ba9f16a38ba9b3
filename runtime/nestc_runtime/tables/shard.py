"""This rank's rows of every table, in host memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nestc_runtime.arrays import Ints
from nestc_runtime.spec import Group, Table
from nestc_runtime.tables.initial import initialize
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.placement import Placement

_FLOATS_AT_ONCE = 1 << 20  # initializing in pieces needs no second copy of a table


class Shard:
    def __init__(
        self,
        groups: Sequence[Group],
        kernels: Sequence[GroupKernels],
        placement: Placement,
        rank: int,
        seed: int,
    ) -> None:
        self.placement, self.rank = placement, rank
        self._groups, self._kernels = groups, kernels
        self.rows = [
            Rows(_empty(count, group.dim), _empty(count, group.state_width))
            for group, count in zip(groups, placement.group_rows, strict=True)
        ]
        for group, rows in zip(groups, self.rows, strict=True):
            for state, columns in zip(group.state, _state_columns(group, rows), strict=True):
                columns.fill_(state.initial)
            for table in group.tables:
                self._initialize(table, rows.weights, seed)

    def read(self, group: int, rows: Ints, target: Rows, places: Ints, step: int) -> None:
        """Copies rows, as that step must see them, to those places in host memory."""
        index, target_index = torch.from_numpy(rows), torch.from_numpy(places)
        self._kernels[group].copy(self.rows[group], index, target, target_index)

    def write(self, group: int, rows: Ints, source: Rows, places: Ints, step: int) -> None:
        """Stores rows, as that step has left them, from those places in host memory."""
        index, target_index = torch.from_numpy(places), torch.from_numpy(rows)
        self._kernels[group].copy(source, index, self.rows[group], target_index)

    def ids(self, table: Table, rank: int) -> Ints:
        """The ids that a rank owns, in the order in which it keeps them."""
        ids = self.placement.ids(table.name, rank, self.placement.local_rows[table.name])
        return ids[ids < table.rows]

    def parts(self) -> Iterator[tuple[Table, str, Tensor]]:
        """Views of each table's `weight` and optimizer state here, a row for each of `ids`."""
        for group, rows in zip(self._groups, self.rows, strict=True):
            names = ["weight", *(state.name for state in group.state)]
            for table in group.tables:
                first = self.placement.local_rows[table.name].start
                own = slice(first, first + len(self.ids(table, self.rank)))
                for name, columns in zip(
                    names, [rows.weights, *_state_columns(group, rows)], strict=True
                ):
                    yield table, name, columns[own]

    def _initialize(self, table: Table, weights: Tensor, seed: int) -> None:
        own = self.placement.local_rows[table.name]
        at_once = max(1, _FLOATS_AT_ONCE // weights.shape[1])
        for first in range(0, len(own), at_once):
            piece = own[first : first + at_once]
            ids = self.placement.ids(table.name, self.rank, piece)
            initialize(weights[piece.start : piece.stop], ids, table, seed)


def _empty(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width, dtype=torch.float32, device="cpu")


def _state_columns(group: Group, rows: Rows) -> Sequence[Tensor]:
    return rows.state.split([state.width for state in group.state], dim=1) if group.state else ()
