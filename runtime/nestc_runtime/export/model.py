"""A trained program as one `nn.Module`, on the trainer's own dense graph and checks of a batch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn

from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.dense.graph import DenseGraph, Output
from nestc_runtime.dense.state import graph_state, load_graph_state
from nestc_runtime.dense.whole_batch import looked_up
from nestc_runtime.errors import NestError, StateError
from nestc_runtime.export.tables import DynamicTable, FixedTable, tables_in
from nestc_runtime.sequences.queries import Search, best_rows
from nestc_runtime.spec import Prediction, Spec


class WholeModel(nn.Module):
    """A program's dense graph and whole tables, from weights under their saved names."""

    def __init__(
        self, spec: Spec, dense: Callable[[int], DenseGraph], saved: Mapping[str, Tensor], seed: int
    ) -> None:
        super().__init__()
        tables = tables_in(spec, saved)
        self.spec = spec
        self.tables = nn.ModuleList(
            DynamicTable(table, saved, seed) if table.rows is None else FixedTable(table, saved)
            for table in tables
        )
        self.dense = dense(seed).requires_grad_(False)
        load_graph_state(self.dense, {name: saved[name] for name in graph_state(self.dense)})
        self._table_places = {table.name: place for place, table in enumerate(tables)}
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It only predicts, so it has no training mode."""
        return super().train(False)

    def table(self, name: str) -> FixedTable:
        return cast(FixedTable, self.tables[self._table_places[name]])


class ExportedModel(WholeModel):
    """Takes a batch, and gives what the trainer's `predict` gives for it."""

    def __init__(self, spec: Spec, dense: Callable[[int], DenseGraph], weights: Path) -> None:
        saved, facts = _read(weights)
        if "since" in facts:
            raise StateError(f"{weights} holds only changes; give it to `apply_changes`")
        super().__init__(spec, dense, saved, int(facts["seed"]))
        self._checkpoint, self._table_format = facts.get("checkpoint"), facts.get("tables")
        self.step = int(facts["steps"])
        """How many steps of training the weights hold."""

    def apply_changes(self, changes: str | Path) -> None:
        """Takes up a file of `nestc export --since`, in place. No call may be running meanwhile."""
        saved, facts = _read(Path(changes))
        if "since" not in facts:
            raise StateError(f"{changes} was not written by `nestc export --since`")
        if facts["since"] != self._checkpoint:
            another = "another checkpoint of " if facts["since_steps"] == str(self.step) else ""
            raise StateError(
                f"{changes} has the changes since {another}step {facts['since_steps']}, "
                f"but this model holds step {self.step}"
            )
        if lacking := [name for name in self._table_places if f"{name}.ids" not in saved]:
            raise StateError(f"{changes} lacks table `{lacking[0]}`; export with the same --only")
        if facts.get("tables") != self._table_format:
            raise StateError(f"{changes} has rows of another type; export with the same --tables")
        load_graph_state(self.dense, saved)
        for name in self._table_places:
            self.table(name).update(saved)
        self.step, self._checkpoint = int(facts["steps"]), facts["checkpoint"]

    def forward(self, batch: object) -> dict[str, Output]:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise NestError(
                "torch.jit.trace would keep this batch's ids and lengths as constants, and give "
                "wrong scores for any other; call the model itself"
            )
        spec = self.spec
        columns = checked(snapshot(batch, {each.name for each in spec.inputs}), spec, spec.predict)
        if not columns.samples:
            return {output.name: _nothing(output) for output in spec.outputs}
        outputs = self.dense.outputs(looked_up(columns, spec.predict, self._rows, self._device))
        return {each.name: self._finished(each, outputs[each.name]) for each in spec.outputs}

    def _finished(self, declared: Prediction, output: Output) -> Output:
        """The dense graph gives only the queries of a `top_k`. They are ranked on the host."""
        if not (top_k := declared.top_k):
            return output
        search = Search.unpack(output[0].cpu(), output[1].cpu(), top_k.dim)
        ids, rows = self.table(top_k.table).whole()
        return best_rows(search, [(ids.cpu(), rows.cpu())], top_k.k).ids.to(self._device)

    def _rows(self, table: str, ids: Tensor) -> Tensor:
        rows: Tensor = self.table(table)(ids.to(self._device))
        return rows

    @property
    def _device(self) -> torch.device:
        return next((weight.device for weight in self.parameters()), torch.device("cpu"))


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def _nothing(output: Prediction) -> Output:
    values = torch.empty(0, output.width, dtype=torch.int64 if output.top_k else torch.float32)
    return (values, torch.empty(0, dtype=torch.int64)) if output.per_token else values
