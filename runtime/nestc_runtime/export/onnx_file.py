"""Writes the `onnx` format. Only this module and `onnx_operators` need the extra `onnx`."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from onnxscript import ir, optimizer
from torch import Tensor

from nestc_runtime.errors import NestError, NestWarning
from nestc_runtime.export.graph_inputs import lengths_of
from nestc_runtime.export.model import WholeModel
from nestc_runtime.export.onnx_operators import OPSET, TRANSLATIONS
from nestc_runtime.export.tracing import Signature, first_line, quietly, trace

_PROBLEM = "nestc.problem"


def save_onnx(model: WholeModel, path: Path) -> Signature:
    """Weights that near the format's limit of 2 GB go beside it, as `NAME.onnx.data`."""
    with quietly():
        traced, signature = trace(model, _gathered)
        try:
            program = torch.onnx.export(
                traced,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                verbose=False,
                optimize=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise NestError(_untranslated(error)) from error
        assert program
        # The rest of the optimizer takes longer than the export, and a runtime has its own.
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    signature = signature._replace(outputs=[_apart(x, signature.inputs) for x in signature.outputs])
    _name(program.model.graph, signature)
    program.save(path)
    return signature


def _gathered(values: Tensor, holds: Tensor, message: str) -> Tensor:
    """ONNX has no assertion. So this reads a zero, from past the end of its tensor on a failure."""
    failures = (~holds).sum()
    zero = torch.onnx.ops.symbolic(
        "Gather",
        (values.new_zeros(1), failures),
        dtype=values.dtype,
        shape=(),
        metadata_props={_PROBLEM: message},
    )
    return values + zero


def _apart(output: str, inputs: list[str]) -> str:
    """Inputs and outputs share one set of names in ONNX."""
    name, dot, rest = output.partition(".")
    if name not in inputs:
        return output
    if not dot:
        problem = f"an input is named `{name}` too, so in ONNX the output is `{name}.output`"
        warnings.warn(problem, NestWarning, stacklevel=1)
    return f"{name}.output{dot}{rest}"


def _name(graph: ir.Graph, signature: Signature) -> None:
    """Inner values get a slash, which no name in a program has."""
    for place, output in enumerate(graph.outputs):  # two outputs may be one value, with one name
        graph.append(copy := ir.node("Identity", [output]))
        graph.outputs[place] = copy.outputs[0]
        graph.outputs[place].type, graph.outputs[place].shape = output.type, output.shape
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for value in inner:
        value.name = f"/{value.name}"
    for values, names in zip((graph.inputs, graph.outputs), signature, strict=True):
        for value, name in zip(values, names, strict=True):
            value.name = name
    _name_sizes([*graph.inputs, *inner], graph.inputs)
    for number, node in enumerate(graph):
        # A runtime's error quotes the name of the node that failed.
        if problem := node.metadata_props.get(_PROBLEM):
            node.name = f"{problem} (node {number})"
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported it


def _name_sizes(values: Iterable[ir.Value], inputs: Sequence[ir.Value]) -> None:
    """`samples`, and `NAME.tokens` for a list, in place of the trace's own symbols."""
    given = {value.name for value in inputs}
    names = {
        x.shape[0]: f"{x.name}.tokens" if lengths_of(x.name) in given else "samples" for x in inputs
    }
    for value in values:
        if value.shape:
            value.shape = ir.Shape([names.get(size, size) for size in value.shape])


def _untranslated(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"cannot translate the graph to ONNX: {first_line(error)}\nhelp: try `--format pt2`"
