"""Initial rows. Each value is a hash of the seed, the table's name, the row and the column."""

import hashlib

import torch
from torch import Tensor

from nestc_runtime.core.hashing import mix
from nestc_runtime.core.indexing.backend import TORCH, IndexBackend
from nestc_runtime.spec import Call, Table

_BEYOND_THE_FILE = Call("normal", {"mean": 0.0, "std": 0.01})


def initial_weights(
    table: Table, ids: Tensor, dim: int, seed: int, backend: IndexBackend = TORCH
) -> Tensor:
    """In float32, on the host."""
    init, weights = table.init, torch.empty(len(ids), dim, dtype=torch.float32)
    if init.name == "file":  # it gives all of a fixed table's rows, but not every dynamic id
        init = _BEYOND_THE_FILE if table.rows is None else Call("constant", {"value": 0.0})
    options = init.options
    if init.name == "constant":
        return weights.fill_(options["value"])
    digest = hashlib.sha256(f"{seed} table {table.name}".encode()).digest()
    salts = mix(mix(ids) ^ int.from_bytes(digest[:8], "little", signed=True))
    backend.run(
        _fill_odd_numbers, weights.numel(), salts, dim, bits := backend.empty(weights.numel())
    )
    weights.copy_(bits.view_as(weights)).mul_(2**-24)  # between -1 and 1, and never either
    if init.name == "uniform":
        low, high = options["low"], options["high"]
        return weights.mul_((high - low) / 2).add_((high + low) / 2)
    return weights.erfinv_().mul_(2**0.5 * options["std"]).add_(options["mean"])


def _fill_odd_numbers(i: Tensor, salts: Tensor, dim: int, numbers: Tensor) -> None:
    """From 24 bits of the hash, which is all that a float32 holds."""
    row = i // dim
    numbers[i] = 2 * (mix(salts[row] + i - row * dim) >> 40 & 0xFFFFFF) + 1 - 0x1000000
