"""Reads a table's first weights from a .npy or safetensors file, a few megabytes at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from nestc_runtime.errors import StateError
from nestc_runtime.spec import Group, Table
from nestc_runtime.tables.rows import DTYPES, checked_ids, pieces

_NPY_MAGIC = b"\x93NUMPY"


@dataclass(frozen=True)
class _Saved:
    shape: Sequence[int]
    weights: Any  # mapped, not read; a slice of it is an array or a tensor
    ids: Tensor | None = None  # of a dynamic table's rows


class WeightFile:
    """Opening it checks all but the values, so that a mistake shows before tables are made."""

    def __init__(self, group: Group, table: Table) -> None:
        self._group, self._table = group, table
        self._path = Path(table.init.options["path"]).expanduser().absolute()
        try:
            self._saved = self._open()
            self._check_shape()
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from error
        except ValueError as error:
            raise self._refusal(str(error)) from error

    def pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Ids, and their weights in the table's type. Rows with no ids are numbered from 0."""
        saved = self._saved
        for piece in pieces(self._group, saved.shape[0]):
            ids = torch.arange(piece.start, piece.stop) if saved.ids is None else saved.ids[piece]
            weights = _as_tensor(saved.weights[piece])
            if not weights.is_floating_point():
                raise self._refusal(f"it holds {weights.dtype}, not floats")
            weights = weights.to(DTYPES[self._group.dtype])
            if not (finite := weights.isfinite().all(1)).all():
                row = int(ids[~finite][0])
                raise self._refusal(f"row {row} is not finite in {self._group.dtype}")
            yield ids, weights

    def _open(self) -> _Saved:
        with self._path.open("rb") as file:
            is_npy = file.read(len(_NPY_MAGIC)) == _NPY_MAGIC
        if not is_npy:
            return self._open_safetensors()
        try:
            array = np.load(self._path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"it is not a whole .npy file of numbers ({error})") from error
        if array.dtype.kind != "f" or array.itemsize > np.float64().itemsize:
            raise ValueError(f"it holds {array.dtype}, not floats of 16 to 64 bits")
        return _Saved(array.shape, array)

    def _open_safetensors(self) -> _Saved:
        try:
            file = safetensors.safe_open(self._path, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"it is neither a .npy file nor a whole safetensors file ({error})\n"
                "help: save the weights with `numpy.save` or `safetensors.torch.save_file`"
            ) from error
        names = file.keys()
        name = self._tensor_among(names)
        weights, ids_name = file.get_slice(name), f"{name.removesuffix('.weight')}.ids"
        ids = checked_ids(ids_name, file.get_tensor(ids_name)) if ids_name in names else None
        return _Saved(weights.get_shape(), weights, ids)

    def _tensor_among(self, names: Sequence[str]) -> str:
        asked: str | None = self._table.init.options["tensor"]
        wanted = asked or (names[0] if len(names) == 1 else f"{self._table.name}.weight")
        if wanted not in names:
            some = ", ".join(f"`{name}`" for name in names[:8]) + ", ..." * (len(names) > 8)
            raise ValueError(
                f"it has no tensor `{wanted}`\n"
                f'help: name one with `file(PATH, tensor = "NAME")`; it has {some or "none"}'
            )
        return wanted

    def _check_shape(self) -> None:
        shape, ids, rows = list(self._saved.shape), self._saved.ids, self._table.rows
        if ids is not None and rows is not None:
            raise ValueError("its rows have ids, so they are for a table with `rows = dynamic`")
        count = rows or (len(ids) if ids is not None else shape[0] if shape else 0)
        if shape != (wanted := [count, self._group.dim]):
            raise ValueError(f"the table needs the shape {wanted}, but the file has {shape}")

    def _refusal(self, cause: str) -> StateError:
        return StateError(f"table `{self._table.name}` cannot start from {self._path}: {cause}")


def _as_tensor(piece: Any) -> Tensor:
    if isinstance(piece, Tensor):
        return piece
    return torch.from_numpy(piece.astype(piece.dtype.newbyteorder("=")))
