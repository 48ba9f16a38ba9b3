"""Finds and replaces the tensors inside any value."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

Value = TypeVar("Value")


def map_tensors(change: Callable[[Tensor], Tensor], value: Value) -> Value:
    """Applies `change` to each tensor inside dataclasses, tuples, lists and mappings."""

    def walk(item: Any) -> Any:
        if isinstance(item, Tensor):
            return change(item)
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(walk, item))
        if isinstance(item, tuple | list):
            return type(item)(map(walk, item))
        if isinstance(item, Mapping):
            return {key: walk(each) for key, each in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, walk(getattr(item, field.name)))
        return item

    changed: Value = walk(value)
    return changed


def tensors_in(value: object) -> list[Tensor]:
    """The tensors inside a value, in the order in which `map_tensors` meets them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
