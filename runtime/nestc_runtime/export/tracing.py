"""Traces a model once, for any batch size and list lengths, and writes the `pt2` format."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from nestc_runtime.core.internals import assert_async
from nestc_runtime.dense.graph import public_name
from nestc_runtime.errors import ModuleError, NestError
from nestc_runtime.export.graph import TensorGraph
from nestc_runtime.export.graph_inputs import Require, example_batch
from nestc_runtime.export.model import WholeModel

# The example's sizes. torch takes 0 and 1 for constants, and may take equal sizes for one symbol.
_SAMPLES, _TOKENS = 7, 3
_ADVICE = (
    "help: a graph has no Python, so no `if`, loop or `tolist` in a module may depend on the "
    "batch's size, lengths or values; `--format package` has no such limit"
)


class Signature(NamedTuple):
    """The names of a graph's tensors, in order."""

    inputs: list[str]
    outputs: list[str]


def save_pt2(model: WholeModel, path: Path) -> Signature:
    with quietly():
        program, signature = trace(model, _asserted)
        with path.open("wb") as file:  # torch's own writer would hide a full disk's OSError
            torch.export.save(program, file)
    return signature


def trace(model: WholeModel, require: Require) -> tuple[ExportedProgram, Signature]:
    spec, graph = model.spec, TensorGraph(model, require)
    batch = example_batch(spec, _SAMPLES, _TOKENS)
    if not batch:
        raise NestError("a graph needs an input for its batch size, but the outputs read none")
    samples, lists = Dim("samples", min=0), [each.name for each in spec.inputs if each.is_list]
    tokens = {name: Dim(f"tokens_{number}", min=0) for number, name in enumerate(lists)}
    shapes = {name: {0: tokens.get(name, samples)} for name in batch}
    suspects: list[str] = []
    try:
        with _watching_sizes(graph, suspects):
            program = torch.export.export(graph, (batch,), dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        cause = first_line(error)
        if suspects and not isinstance(error, ModuleError):
            cause = f"`{'` or `'.join(suspects)}` works only for some sizes of batch"
        raise ModuleError(f"cannot trace the graph: {cause}\n{_ADVICE}") from error
    return program, Signature(list(batch), program.call_spec.out_spec.context)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def quietly() -> Iterator[None]:
    """torch warns of its own internals, and logs a failed trace at great length."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _asserted(values: Tensor, holds: Tensor, message: str) -> Tensor:
    assert_async(holds.all(), message)
    return values


@contextmanager
def _watching_sizes(graph: TensorGraph, suspects: list[str]) -> Iterator[None]:
    """Lists the layers in which the trace assumes something of a size, which torch would not."""
    guards: list[object] = []
    dense, before = graph.model.dense, 0

    def begin(_: nn.Module, arguments: tuple[Mapping[str, Any]]) -> None:
        nonlocal guards
        guards = next(iter(arguments[0].values())).shape[0].node.shape_env.guards

    def enter(*_: object) -> None:
        nonlocal before
        before = len(guards)

    def leave(name: str, *_: object) -> None:
        if len(guards) > before:
            suspects.append(public_name(dense, name))

    with ExitStack() as hooks:
        hooks.enter_context(graph.register_forward_pre_hook(begin))
        for name, layer in dense.named_children():
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(partial(leave, name)))
        yield
