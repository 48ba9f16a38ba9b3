"""Whole tables in plain torch, with their rows as they were trained or in 8 bits."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nestc_runtime.core.indexing.backend import IndexBackend, IndexKernel
from nestc_runtime.spec import Spec, Table
from nestc_runtime.tables.initial import initial_weights

_LEVELS = 255


class _AnyCount(IndexBackend):
    def run(self, kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
        kernel(self.arange(count), *arguments)


ANY_COUNT = _AnyCount()
"""Runs an index kernel without asking whether its count is 0, which a trace cannot know."""


def tables_in(spec: Spec, saved: Mapping[str, Tensor]) -> list[Table]:
    """With `--only`, some are left out."""
    return [t for group in spec.groups for t in group.tables if f"{t.name}.weight" in saved]


def in_int8(spec: Spec, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each table's rows become `weight * scale + offset`, from their least value to their most."""
    quantized = dict(saved)
    for table in tables_in(spec, saved):
        rows = saved[f"{table.name}.weight"].float()
        offset = rows.amin(1, keepdim=True)
        scale = (rows.amax(1, keepdim=True) - offset) / _LEVELS
        levels = (rows - offset).div_(scale.masked_fill(scale == 0, 1)).round_().clamp_(0, _LEVELS)
        columns = {"weight": levels.to(torch.uint8), "scale": scale, "offset": offset}
        quantized |= {f"{table.name}.{name}": column for name, column in columns.items()}
    return quantized


class FixedTable(nn.Module):
    """Takes its tensors from a file's, by their saved names."""

    scale: Tensor | None
    offset: Tensor | None

    def __init__(self, table: Table, saved: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.table = table
        self.weight = nn.Parameter(saved[f"{table.name}.weight"], requires_grad=False)
        for name in ("scale", "offset"):
            self.register_buffer(name, saved.get(f"{table.name}.{name}"))

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows_at(ids)

    def whole(self) -> tuple[Tensor, Tensor]:
        """Every id that has a row, in order, and those rows."""
        return torch.arange(len(self.weight), device=self.weight.device), self._rows_at(slice(None))

    def update(self, changes: Mapping[str, Tensor]) -> None:
        for name, column in self._columns().items():
            column[self._given(changes, "ids")] = self._given(changes, name)

    def _rows_at(self, places: Tensor | slice) -> Tensor:
        rows = self.weight[places].float()
        if self.scale is None or self.offset is None:
            return rows
        return rows * self.scale[places] + self.offset[places]

    def _columns(self) -> dict[str, Tensor]:
        columns = {"weight": self.weight, "scale": self.scale, "offset": self.offset}
        return {name: column for name, column in columns.items() if column is not None}

    def _given(self, changes: Mapping[str, Tensor], name: str) -> Tensor:
        return changes[f"{self.table.name}.{name}"].to(self.weight.device)


class DynamicTable(FixedTable):
    """The rows that training made. Any other id reads as the row that it would begin with."""

    ids: Tensor

    def __init__(self, table: Table, saved: Mapping[str, Tensor], seed: int) -> None:
        super().__init__(table, saved)
        self.register_buffer("ids", saved[f"{table.name}.ids"])
        self._seed = seed

    def forward(self, ids: Tensor) -> Tensor:
        if not len(self.ids):
            return self._initial(ids)
        places = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
        unseen = (self.ids[places] != ids).nonzero()[:, 0]
        return self._rows_at(places).index_put((unseen,), self._initial(ids[unseen]))

    def whole(self) -> tuple[Tensor, Tensor]:
        return self.ids, self._rows_at(slice(None))

    def update(self, changes: Mapping[str, Tensor]) -> None:
        ids = self._given(changes, "ids")
        stays = ~torch.isin(self.ids, torch.cat([ids, self._given(changes, "evicted")]))
        self.ids, order = torch.cat([self.ids[stays], ids]).sort()
        for name, column in self._columns().items():
            column.data = torch.cat([column[stays], self._given(changes, name)])[order]

    def _initial(self, ids: Tensor) -> Tensor:
        rows = initial_weights(self.table, ids.cpu(), self.weight.shape[1], self._seed, ANY_COUNT)
        if self.scale is None:
            rows = rows.to(self.weight.dtype)
        return rows.to(ids.device, torch.float32)
