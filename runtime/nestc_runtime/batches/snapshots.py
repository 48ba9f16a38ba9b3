"""Copies a batch as it is read, because a loader may refill its tensors while it is in flight."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.batches.nested import NestedBatch
from nestc_runtime.batches.torchrec import Feature, unpacked
from nestc_runtime.errors import BatchError

Array: TypeAlias = NDArray[Any] | Tensor
"""Only ids that are on the trainer's device are tensors."""
Snapshot = Mapping[str, Array | tuple[Array, ...] | Feature | None]
"""A copy of a batch. What the program does not declare keeps only its name."""
Receive = Callable[[Tensor], Tensor | None]


class NestedSnapshot(dict[str, Feature]):
    """The inputs that were found in a batch of another form, and that batch."""

    def __init__(self, inputs: Mapping[str, Feature], nested: NestedBatch) -> None:
        super().__init__(inputs)
        self.nested = nested


def snapshot(
    batch: object,
    inputs: Collection[str],
    id_inputs: Collection[str] = (),
    receive: Receive = lambda tensor: None,
) -> Snapshot:
    """`receive` may take the ids of `id_inputs` straight to a device. See `Device.receiving`."""

    def ids(name: str, value: object) -> Array:
        is_ids = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
        received = receive(value) if isinstance(value, Tensor) and is_ids else None
        return _array(name, value) if received is None else received

    def copied(name: str, value: object) -> Array | tuple[Array, ...] | Feature:
        first = ids if name in id_inputs else _array
        if isinstance(value, Feature):
            return value
        if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor | np.ndarray):
            return first(name, value[0]), *(_array(name, part) for part in value[1:])
        return first(name, value)

    batch = unpacked(batch, inputs, ids)
    if not isinstance(batch, Mapping):
        raise BatchError(f"a batch is a dict from input name to tensor, not {type(batch).__name__}")
    return {str(k): copied(k, value) if k in inputs else None for k, value in batch.items()}


def _array(name: str, value: object) -> NDArray[Any]:
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        found = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise BatchError(f"input `{name}` must be a tensor of numbers, not {found}")
    return value.copy()
