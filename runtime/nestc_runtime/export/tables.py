"""Whole tables, in plain torch."""

import torch
from torch import Tensor, nn

from nestc_runtime.spec import Table
from nestc_runtime.tables.initial import initial_weights


class FixedTable(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()

    def update(self, ids: Tensor, rows: Tensor, evicted: Tensor) -> None:
        self.weight[ids] = rows


class DynamicTable(FixedTable):
    """The rows that training made. Any other id reads as the row that it would begin with."""

    ids: Tensor

    def __init__(self, weight: Tensor, sorted_ids: Tensor, table: Table, seed: int) -> None:
        super().__init__(weight)
        self.register_buffer("ids", sorted_ids)
        self._table, self._seed = table, seed

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, ids)
        known = places != torch.searchsorted(self.ids, ids, right=True)
        rows = self.weight.new_empty(len(ids), self.weight.shape[1])
        rows[known] = self.weight[places[known]]
        unseen = initial_weights(self._table, ids[~known].cpu(), rows.shape[1], self._seed)
        rows[~known] = unseen.to(rows)
        return rows.float()

    def update(self, ids: Tensor, rows: Tensor, evicted: Tensor) -> None:
        stays = ~torch.isin(self.ids, torch.cat([ids, evicted]))
        self.ids, order = torch.cat([self.ids[stays], ids]).sort()
        self.weight.data = torch.cat([self.weight[stays], rows])[order]
