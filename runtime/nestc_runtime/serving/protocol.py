"""The Open Inference Protocol's request and response bodies, with the binary tensor extension.

This module knows the wire format and nothing of any model.
"""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

JSON_LENGTH = "Inference-Header-Content-Length"

Array = NDArray[Any]
_Field = TypeVar("_Field")

_NUMBERS: Mapping[str, np.dtype[Any]] = {"INT64": np.dtype("<i8"), "FP32": np.dtype("<f4")}
_JSON_TYPES: Mapping[str, set[type]] = {
    "INT64": {int},
    "FP32": {int, float, type(None)},  # null is a missing value
    "BYTES": {str},
}
_JSON_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
_UNSUPPORTED = ("classification", "shared_memory_region")
_MOST_AXES = 2
_LONGEST_QUOTE = 80


class Refusal(Exception):
    """A request that gets an error instead of an answer."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Request:
    id: str | None
    inputs: Mapping[str, Array]  # BYTES are an array of `str` objects
    outputs: Mapping[str, bool]  # those asked for, and whether in binary; empty asks for all
    binary: bool  # whether outputs are in binary if none is named
    prefill: bool


def quoted(value: object) -> str:
    """A client's value, short and with no control characters, for a message."""
    text = repr(value)[1:-1] if isinstance(value, str) else repr(value)
    return f"`{text[:_LONGEST_QUOTE]}{'...' if len(text) > _LONGEST_QUOTE else ''}`"


def datatype_of(array: Array) -> str:
    return {"i": "INT64", "f": "FP32", "O": "BYTES"}[array.dtype.kind]


def read_request(body: bytearray, json_length: str | None, accepted: Mapping[str, str]) -> Request:
    """`accepted` has each input's datatypes, as words. `json_length` is the header's value."""
    fields, binary = _split(body, json_length)
    inputs: dict[str, Array] = {}
    for tensor in _tensors(fields, "inputs", None):
        name = tensor["name"]
        if name not in accepted:
            known = ", ".join(f"`{each}`" for each in accepted)
            raise Refusal(f"the model has no input {quoted(name)}; its inputs are {known}")
        if name in inputs:
            raise Refusal(f"input `{name}` is given twice")
        inputs[name], binary = _read_tensor(tensor, accepted[name], binary)
    if binary:
        raise Refusal(f"the body has {len(binary)} bytes that no input's binary_data_size covers")
    parameters = _field(fields, "parameters", dict, "the request", {})
    all_binary = _field(parameters, "binary_data_output", bool, "the request", False)
    outputs = {
        tensor["name"]: _field(tensor["parameters"], "binary_data", bool, "an output", all_binary)
        for tensor in _tensors(fields, "outputs", [])
    }
    id = None if fields.get("id") is None else _field(fields, "id", str, "the request")
    prefill = _field(parameters, "prefill", bool, "the request", False)
    return Request(id, inputs, outputs, all_binary, prefill)


def write_response(
    model: str, request: Request, outputs: Mapping[str, Array], parameters: Mapping[str, object]
) -> tuple[bytes, int | None]:
    """The body and, if binary data follows its JSON, the length of that JSON."""
    tensors: list[dict[str, object]] = []
    binary = []
    for name in request.outputs if outputs and request.outputs else outputs:
        array = outputs[name]
        datatype = datatype_of(array)
        tensor: dict[str, object] = {"name": name, "datatype": datatype, "shape": array.shape}
        if request.outputs.get(name, request.binary):
            binary.append(array.astype(_NUMBERS[datatype], copy=False).tobytes())
            tensors.append(tensor | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            tensors.append(tensor | {"data": array.ravel().tolist()})
    echoed = {} if request.id is None else {"id": request.id}
    fields = {"model_name": model, **echoed, "parameters": parameters, "outputs": tensors}
    text = json.dumps(fields).encode()
    return b"".join([text, *binary]), len(text) if binary else None


def _split(body: bytearray, json_length: str | None) -> tuple[dict[str, Any], memoryview]:
    length, hint = len(body), ""
    if json_length is not None:
        hint = f"; is the header {JSON_LENGTH} left over from another request?"
        is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 20
        if not is_number or int(json_length) > len(body):
            raise Refusal(f"the body has {length} bytes, not {quoted(json_length)} of JSON{hint}")
        length = int(json_length)
    try:
        fields = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON ({error}){hint}") from None
    if not isinstance(fields, dict):
        raise Refusal("the body must be a JSON object with the field `inputs`")
    return fields, memoryview(body)[length:]


def _field(
    fields: Mapping[str, Any],
    name: str,
    kind: type[_Field],
    owner: str,
    default: _Field | None = None,
) -> _Field:
    value = default if fields.get(name) is None else fields[name]
    if not isinstance(value, kind):
        raise Refusal(f"`{name}` of {owner} must be {_JSON_NAMES[kind]}")
    return value


def _tensors(fields: Mapping[str, Any], role: str, default: list[Any] | None) -> list[Any]:
    """Each has a `name` and `parameters`."""
    tensors = _field(fields, role, list, "the request", default)
    for tensor in tensors:
        if not isinstance(tensor, dict):
            raise Refusal(f"each of `{role}` must be an object")
        name = quoted(_field(tensor, "name", str, f"each of `{role}`"))
        tensor["parameters"] = _field(tensor, "parameters", dict, name, {})
        for parameter in _UNSUPPORTED:
            if parameter in tensor["parameters"]:
                raise Refusal(f"{name} has the parameter `{parameter}`, which is not supported")
    return tensors


def _read_tensor(
    tensor: Mapping[str, Any], datatypes: str, binary: memoryview
) -> tuple[Array, memoryview]:
    """The tensor's values, and the binary data that is left for those after it."""
    what = f"input `{tensor['name']}`"
    datatype, shape = _field(tensor, "datatype", str, what), _field(tensor, "shape", list, what)
    if datatype not in _JSON_TYPES or datatype not in datatypes:
        raise Refusal(f"{what} must have the datatype {datatypes}, not {quoted(datatype)}")
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise Refusal(f"{what} cannot have the shape {quoted(shape)}")
    size = tensor["parameters"].get("binary_data_size")
    if size is None:
        values = _from_json(_field(tensor, "data", list, what), datatype, what)
    elif type(size) is int and 0 <= size <= len(binary):
        values, binary = _from_binary(binary[:size], datatype, what), binary[size:]
    else:
        left = f"{len(binary)} bytes follow the JSON that {JSON_LENGTH} measures"
        raise Refusal(f"{what} has a binary_data_size of {quoted(size)}, but {left}")
    if len(values) != math.prod(shape):
        raise Refusal(f"{what} has the shape {shape}, but {len(values)} values")
    return values.reshape(shape), binary


def _from_json(data: list[Any], datatype: str, what: str) -> Array:
    found = set(map(type, data))
    if found == {list}:  # the protocol allows a matrix as an array of rows
        if len(set(map(len, data))) > 1:
            raise Refusal(f"{what} has rows of different lengths, so they do not fit its shape")
        data = list(chain.from_iterable(data))
        found = set(map(type, data))
    if not found <= _JSON_TYPES[datatype]:
        wrong = next(value for value in data if type(value) not in _JSON_TYPES[datatype])
        raise Refusal(f"{what} has the datatype {datatype}, but holds {quoted(wrong)}")
    try:
        with np.errstate(over="raise"):
            return np.array(data, _NUMBERS.get(datatype, object))
    except (OverflowError, FloatingPointError):
        raise Refusal(f"{what} holds a number that is too large for {datatype}") from None


def _from_binary(data: memoryview, datatype: str, what: str) -> Array:
    if datatype in _NUMBERS:
        if len(data) % _NUMBERS[datatype].itemsize:
            raise Refusal(f"{what} has {len(data)} bytes, which are not whole {datatype} values")
        return np.frombuffer(data, _NUMBERS[datatype])
    texts, end = [], 0
    try:
        while end < len(data):  # each text follows its length, which takes four bytes
            (length,) = struct.unpack_from("<I", data, end)
            texts.append(struct.unpack_from(f"{length}s", data, end + 4)[0].decode())
            end += 4 + length
    except (struct.error, UnicodeDecodeError):
        raise Refusal(f"value {len(texts)} of {what} is cut short, or is not UTF-8") from None
    return np.array(texts, object)
