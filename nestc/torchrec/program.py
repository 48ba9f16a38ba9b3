"""The program for a TorchRec model: its tables, and all the rest of it as one `module`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nestc_dsl import Program, parse
from nestc_dsl.program import ModuleSize
from nestc_runtime.model.torchrec.tables import LONGEST_LIST, Embeddings, EmbeddingTable

# A larger table on the `meta` device is split by rows: that is how users say that it may not fit.
_LARGEST_WHOLE_TABLE = 2**27  # bytes


def program_of(
    model: Any, embeddings: Embeddings, exact: bool, overrides: Mapping[str, str]
) -> Program:
    splits_large = not overrides.keys() & {"shard", "schedule.shard"}
    text = _text(type(model).__name__, embeddings, exact, splits_large)
    tables = {id(table.weight) for table in embeddings.tables}
    size = ModuleSize(
        parameters=sum(x.numel() for x in model.parameters() if id(x) not in tables),
        layers=sum(not any(True for _ in part.children()) for part in model.modules()),
    )
    program = parse(text, "<from_torchrec>", overrides, origin="<arguments of from_torchrec>")
    return replace(program, module_size=size)


def _text(model: str, embeddings: Embeddings, exact: bool, splits_large: bool) -> str:
    """The trainer supplies the module, and calls it on the user's batch and these rows."""
    lookups = dict.fromkeys(
        ("sum({})" if layer.is_summed else "{}").format(f"{layer.table}[{embeddings.inputs[x]}]")
        for layer in embeddings.layers
        for x in layer.features
    )
    path = "model:" + re.sub(r"\W", "_", model, flags=re.ASCII)
    arguments = [f'"{path}"', *lookups, "out = 1", *["exact = false"] * (not exact)]
    lines = [
        "pipeline torchrec_model\n",
        *(f"input {name} : ids(max = {LONGEST_LIST:_})" for name in embeddings.inputs.values()),
        "",
        *(_declaration(table, splits_large) for table in embeddings.tables),
        "\ngraph {\n  model = module(",
        *(f"    {argument}," for argument in arguments),
        "  )\n}\n",
        "loss average(model)",
        "metric loss = average(model)",
        "output model = model\n",
    ]
    return "\n".join(lines)


def _declaration(table: EmbeddingTable, splits_large: bool) -> str:
    (rows, dim), (low, high) = table.weight.shape, table.init_range
    init = f"uniform({low!r}, {high!r})" if low != high else f"constant({low!r})"
    options = [f"rows = {rows:_}", f"dim = {dim}", f"init = {init}"]
    if table.dtype != "fp32":
        options.append(f"dtype = {table.dtype}")
    if not table.weight.requires_grad:
        options.append("frozen = true")
    if splits_large and table.weight.is_meta and table.weight.nbytes > _LARGEST_WHOLE_TABLE:
        options.append("shard = rows")
    return f"table {table.name} ({', '.join(options)})"
