"""A dense graph's state as tensors alone, under the names that the program gives them.

A module's `get_extra_state` may give any object. Plain data and tensors become the bytes of a JSON
text, so that they are saved like any weight, and without pickle.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nestc_runtime.dense.graph import DenseGraph, public_name
from nestc_runtime.errors import ModuleError

_MARK = b"nestc extra state\n"
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}


def is_extra_state(name: str) -> bool:
    """Unlike a weight, it may change its size and type from one step to the next."""
    return name.endswith("._extra_state")


def graph_state(graph: DenseGraph) -> dict[str, Tensor]:
    state = {public_name(graph, key): value for key, value in graph.state_dict().items()}
    return {name: _packed_state(name, x) for name, x in state.items()}


def load_graph_state(graph: DenseGraph, state: Mapping[str, Tensor]) -> None:
    """Copies in those that are given."""
    names = {key: public_name(graph, key) for key in graph.state_dict()}
    given = {key: state[name] for key, name in names.items() if name in state}
    values = {key: unpacked(x) if is_extra_state(key) else x for key, x in given.items()}
    graph.load_state_dict(graph.state_dict() | values)


def _packed_state(name: str, value: object) -> Tensor:
    try:
        return packed(value)
    except TypeError as error:
        raise ModuleError(
            f"`{name}` cannot be saved, because `get_extra_state` gives {error}\n"
            "help: give tensors, numbers, text and None, in dicts, lists, tuples or sets"
        ) from None


def packed(value: object) -> Tensor:
    """A tensor as it is, and plain data as bytes. Anything else is a `TypeError`."""
    if isinstance(value, Tensor):
        return value
    text = json.dumps(_to_json(value))
    return torch.frombuffer(bytearray(_MARK + text.encode()), dtype=torch.uint8)


def unpacked(tensor: Tensor) -> object:
    content = tensor.numpy(force=True).tobytes() if tensor.dtype == torch.uint8 else b""
    if not content.startswith(_MARK):
        return tensor.clone()
    return _from_json(json.loads(content.removeprefix(_MARK)))


def _to_json(value: object) -> object:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            content = safetensors.torch.save({"": value.detach().cpu().contiguous()})
            return {"tensor": base64.b64encode(content).decode()}
        case Mapping():
            return {"dict": [list(map(_to_json, pair)) for pair in value.items()]}
    if _CONTAINERS.get(kind := type(value).__name__) is type(value):
        return {kind: list(map(_to_json, value))}
    raise TypeError(f"an object of the class `{kind}`")


def _from_json(value: Any) -> Any:
    match value:
        case {"tensor": text}:
            return safetensors.torch.load(base64.b64decode(text))[""]
        case {"dict": pairs}:
            return {_from_json(key): _from_json(item) for key, item in pairs}
        case dict():
            ((kind, items),) = value.items()
            return _CONTAINERS[kind](map(_from_json, items))
    return value
