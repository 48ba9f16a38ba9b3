"""A trained program as one `nn.Module`, on the trainer's own dense graph and checks of a batch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor, nn

from ..._runtime.batches.columns import Columns, checked, snapshot
from ..._runtime.dense.graph import DenseGraph, MicroBatch, Output
from ..._runtime.dense.lists import Lists
from ..._runtime.export.tables import DynamicTable, FixedTable
from ..._runtime.spec import Lookup, Prediction, Spec, Table


class ExportedModel(nn.Module):
    """Takes a batch, and gives what the trainer's `predict` gives for it."""

    def __init__(self, spec: Spec, dense: Callable[[int], DenseGraph], weights: Path) -> None:
        super().__init__()
        with safe_open(weights, "pt") as file:
            seed = int(file.metadata()["seed"])
            saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tables = [table for group in spec.groups for table in group.tables]
        self.spec = spec
        self.tables = nn.ModuleList(_table(table, saved, seed) for table in tables)
        self.dense = dense(seed).requires_grad_(False)
        self.dense.load_state_dict({key: saved[self._name(key)] for key in self.dense.state_dict()})
        self._table_places = {table.name: place for place, table in enumerate(tables)}
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It only predicts, so it has no training mode."""
        return super().train(False)

    def forward(self, batch: object) -> dict[str, Output]:
        spec = self.spec
        columns = checked(snapshot(batch, {each.name for each in spec.inputs}), spec, spec.predict)
        if not columns.samples:
            return {output.name: _nothing(output) for output in spec.outputs}
        return dict(self.dense.outputs(self._looked_up(columns)))

    def _looked_up(self, columns: Columns) -> MicroBatch:
        needs = self.spec.predict
        return MicroBatch(
            floats={name: self._tensor(column) for name, column in columns.floats.items()},
            lengths={name: self._tensor(lists.lengths) for name, lists in columns.lists.items()},
            lookups=[self._look_up(lookup, columns) for lookup in needs.lookups],
            targets=[self._tensor(columns.view(target.ids).values) for target in needs.targets],
            places=torch.arange(columns.samples, device=self._device),
            step=0,
            statistics={},
        )

    def _look_up(self, lookup: Lookup, columns: Columns) -> Tensor:
        ids = columns.view(lookup.ids)
        rows: Tensor = self.tables[self._table_places[lookup.table]](self._tensor(ids.values))
        if lookup.pooled:
            return Lists(self._tensor(ids.lengths), tokens=len(rows)).sum(rows)
        return rows

    def _name(self, key: str) -> str:
        layer, dot, rest = key.partition(".")
        return self.dense.layer_names.get(layer, layer) + dot + rest

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    @property
    def _device(self) -> torch.device:
        return next((weight.device for weight in self.parameters()), torch.device("cpu"))


def _table(table: Table, saved: Mapping[str, Tensor], seed: int) -> nn.Module:
    weight = saved[f"{table.name}.weight"]
    if table.rows is None:
        return DynamicTable(weight, saved[f"{table.name}.ids"], table, seed)
    return FixedTable(weight)


def _nothing(output: Prediction) -> Output:
    values = torch.empty(0, output.width, dtype=torch.float32)
    return (values, torch.empty(0, dtype=torch.int64)) if output.per_token else values
