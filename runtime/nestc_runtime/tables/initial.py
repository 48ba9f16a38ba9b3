"""Initial rows. Each value is a hash of the seed, the table's name, the row and the column."""

import hashlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.core.arrays import Floats, Ints
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.keys import mix
from nestc_runtime.spec import Call, Group, Table
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.tables.rows import DTYPES, empty_rows, named_columns

_BITS = 24  # all that a float32 holds
_BEYOND_THE_FILE = Call("normal", {"mean": 0.0, "std": 0.01})


def initial_rows(group: Group, table: Table, ids: Ints, seed: int) -> Rows:
    rows = empty_rows(replace(group, dtype="fp32"), len(ids))
    _initialize(rows.weights, ids, table, seed)
    columns = named_columns(group, rows)
    for state in group.state:
        columns[state.name].fill_(state.initial)
    return Rows(rows.weights.to(DTYPES[group.dtype]), rows.state)


def _initialize(weights: Tensor, ids: Ints, table: Table, seed: int) -> None:
    init = table.init
    if init.name == "file":  # it gives all of a fixed table's rows, but not every dynamic id
        init = _BEYOND_THE_FILE if table.rows is None else Call("constant", {"value": 0.0})
    options = init.options
    if init.name == "constant":
        weights.fill_(options["value"])
        return
    digest = hashlib.sha256(f"{seed} table {table.name}".encode()).digest()
    _fill_uniform(weights.numpy(), ids, int.from_bytes(digest[:8], "little", signed=True))
    if init.name == "uniform":
        weights.mul_((options["high"] - options["low"]) / 2)
        weights.add_((options["high"] + options["low"]) / 2)
    else:
        torch.erfinv(weights, out=weights).mul_(2**0.5 * options["std"]).add_(options["mean"])


@host_kernel(allocates=False)
def _fill_uniform(weights: Floats, ids: Ints, salt: int) -> None:
    """Between -1 and 1, and never either."""
    for row in range(len(ids)):
        row_salt = np.int64(mix(np.int64(mix(ids[row])) ^ salt))
        for column in range(weights.shape[1]):
            bits = np.int32(mix(row_salt + column) >> np.uint64(64 - _BITS))
            weights[row, column] = (2 * bits + 1 - (1 << _BITS)) / (1 << _BITS)
