"""Whole tables, in plain torch."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from ..._runtime.arrays import Ints
from ..._runtime.data.hashing import mix
from ..._runtime.spec import Table

_BITS = 24


class FixedTable(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()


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
        unseen = ids[~known].numpy(force=True)
        rows[~known] = _initial(self._table, unseen, rows.shape[1], self._seed).to(rows)
        return rows.float()


def _initial(table: Table, ids: Ints, dim: int, seed: int) -> Tensor:
    """The twin of the trainer's kernel for initial rows."""
    kind, options = table.init.name, table.init.options
    if kind == "constant":
        return torch.full((len(ids), dim), float(options["value"]))
    digest = hashlib.sha256(f"{seed} table {table.name}".encode()).digest()
    salts = mix(mix(ids) ^ np.uint64(int.from_bytes(digest[:8], "little")))
    words = mix(np.add.outer(salts, np.arange(dim, dtype=np.uint64)))
    bits = (words >> np.uint64(64 - _BITS)).astype(np.int64)
    uniform = torch.from_numpy((2 * bits + 1 - (1 << _BITS)) / (1 << _BITS)).float()
    if kind == "uniform":
        low, high = float(options["low"]), float(options["high"])
        return uniform * ((high - low) / 2) + (high + low) / 2
    mean, std = (0.0, 0.01) if kind == "file" else (float(options["mean"]), float(options["std"]))
    return uniform.erfinv_().mul_(2**0.5 * std).add_(mean)
