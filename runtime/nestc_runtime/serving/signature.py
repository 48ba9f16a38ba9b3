"""A program's inputs and outputs as the protocol's tensors."""

from collections.abc import Iterator, Mapping
from http import HTTPStatus

import numpy as np
import pyarrow as pa

from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.columns import Columns
from nestc_runtime.data.values import read_values
from nestc_runtime.errors import BatchError
from nestc_runtime.serving.protocol import Array, Refusal, Request, quoted
from nestc_runtime.serving.samples import values_in
from nestc_runtime.serving.settings import REQUEST_VALUES
from nestc_runtime.spec import Input, Pass, Spec

LENGTHS = ".lengths"
_ANY = -1  # the size of an axis that may vary


class Signature:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._followed = {output.follows for output in spec.outputs}
        self.inputs = [each for x in spec.inputs_of(spec.predict) for each in _describe_input(x)]
        self.outputs = list(self._describe_outputs())
        self._output_names = [str(output["name"]) for output in self.outputs]
        self.datatypes = {str(each["name"]): str(each["datatype"]) for each in self.inputs}
        """What each input may be sent as."""
        for declared in spec.inputs_of(spec.predict):
            if declared.hash is not None:
                self.datatypes[declared.name] = "INT64 or BYTES"

    def columns(self, request: Request, needs: Pass) -> Columns:
        """The request's samples, with the inputs that a pass reads, checked as a batch is."""
        for name in request.outputs:
            if name not in self._output_names:
                known = ", ".join(f"`{each}`" for each in self._output_names)
                raise Refusal(f"the model has no output {quoted(name)}; its outputs are {known}")
        batch = {x.name: self._column(x, request.inputs) for x in self._spec.inputs_of(needs)}
        try:
            columns = checked(batch, self._spec, needs)
        except BatchError as error:
            raise Refusal(str(error)) from None
        if not columns.samples:
            raise Refusal(f"the request has no samples: input `{needs.inputs[0]}` is empty")
        if columns.samples > 1 and (values := values_in(columns)) > REQUEST_VALUES:
            problem = f"the request has {values} samples and ids, and the limit is {REQUEST_VALUES}"
            raise Refusal(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        return columns

    def _column(self, declared: Input, given: Mapping[str, Array]) -> Array | tuple[Array, ...]:
        name = declared.name
        if name not in given:
            raise Refusal(f"the request has no input `{name}`")
        values = _keys(declared, given[name]) if given[name].dtype == object else given[name]
        if not declared.is_list:
            return values.copy()  # a view would keep the whole body in memory
        lengths = given.get(name + LENGTHS, np.array([values.size]))
        for part, array in ((name, values), (name + LENGTHS, lengths)):
            if array.ndim != 1:
                raise Refusal(f"input `{part}` must be flat, not of shape {list(array.shape)}")
        if name in self._followed and (longest := lengths.max(initial=0)) > declared.size:
            raise Refusal(
                f"input `{name}` has a list of {longest}, but its `max` is {declared.size}; "
                "it is not cut, since an output has a row for each of its tokens"
            )
        return values.copy(), lengths.copy()

    def _describe_outputs(self) -> Iterator[dict[str, object]]:
        for output in self._spec.outputs:
            yield _tensor(output.name, "INT64" if output.top_k else "FP32", _ANY, output.width)
            if output.per_token:
                yield _tensor(output.name + LENGTHS, "INT64", _ANY)


def _describe_input(declared: Input) -> Iterator[dict[str, object]]:
    datatype = "INT64" if declared.kind in ("id", "ids") else "FP32"
    width = [declared.size] if declared.kind == "floats" else []
    yield _tensor(declared.name, datatype, _ANY, *width)
    if declared.is_list:
        yield _tensor(declared.name + LENGTHS, "INT64", _ANY)


def _tensor(name: str, datatype: str, *shape: int) -> dict[str, object]:
    return {"name": name, "datatype": datatype, "shape": shape}


def _keys(declared: Input, texts: Array) -> Array:
    """The keys that the same texts would have in a data file."""
    try:
        cells = pa.array(texts.ravel(), pa.string())
    except UnicodeEncodeError:
        raise Refusal(f"input `{declared.name}` holds text that is not valid Unicode") from None
    return np.asarray(read_values(cells, declared), np.int64).reshape(texts.shape)
