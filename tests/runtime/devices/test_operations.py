"""The torch operations that a training step calls on a device, as `virtual` records them.

Each must give the same bits on every run on CUDA, by the list in the documentation of
`torch.use_deterministic_algorithms`. `embedding_bag` is left out since Ascend lacks it. Before you
add an operation, look it up in both that list and torch_npu's table of supported APIs.
"""

import re
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices import VirtualDevice
from tests.support.ranks import build
from tests.support.recording import Recorder

pytest.importorskip("triton")

# Beside the elementwise operations, and those that `ALLOWED_IF` names.
ALLOWED = {
    *("arange", "eye", "fill", "full_like", "ones", "ones_like", "zero", "zeros", "zeros_like"),
    *("new_full", "new_ones", "new_zeros", "triu_indices", "copy", "_to_copy", "cat", "stack"),
    *("constant_pad_nd", "flip", "masked_fill", "abs", "floor_divide", "_local_scalar_dense"),
    *("gather", "index", "index_copy", "index_select", "repeat_interleave", "searchsorted", "sort"),
    *(
        "all",
        "allclose",
        "amin",
        "aminmax",
        "max",
        "mean",
        "sum",
        "linalg_vector_norm",
        "logsumexp",
    ),
    *("addmm", "bmm", "mm", "native_layer_norm", "_softmax", "_log_softmax", "softplus"),
    *("binary_cross_entropy_with_logits", "mse_loss", "nll_loss", "diagonal", "select", "slice"),
    *("amax", "rand", "randn", "repeat"),  # to check a user's module, at its first call
    *("_foreach_add", "_foreach_copy"),
}


def are_distinct(places):
    return len(places.unique(dim=0)) == len(places)


def adds_once(target, axis, index, source):
    """Zeros may be added in any order."""
    return are_distinct(index[source.movedim(axis, 0).reshape(len(index), -1).any(1)])


def puts_in_order(target, indices, values, accumulate=False, *rest):
    """With `accumulate`, CUDA sorts the indices."""
    places = torch.broadcast_tensors(*(index for index in indices if index is not None))
    return accumulate or are_distinct(torch.stack([each.flatten() for each in places], 1))


ALLOWED_IF = {
    "cumsum": lambda values, *axis, **options: not values.is_floating_point(),
    "index_add": adds_once,
    "index_put": puts_in_order,
    "_index_put_impl": puts_in_order,
    "scatter_add": lambda target, axis, index, source: source.equal(source.round()),  # exact
    "scatter_reduce": lambda *given, **options: given[4] == "amax",
}


def is_allowed(launch):
    name = re.sub(r"(_forward|_backward(_data)?|_)$", "", launch.name)
    if name in ALLOWED_IF:
        return ALLOWED_IF[name](*launch.arguments, **launch.options)
    return name in ALLOWED or torch.Tag.pointwise in launch.operation.tags


@pytest.fixture
def backward_on_the_device(monkeypatch):
    """The virtual device cannot see into a backward pass, where code may ask where a tensor is."""
    grad = torch.autograd.grad

    def on_the_device(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            return grad(*arguments, **options)

    monkeypatch.setattr(torch.autograd, "grad", on_the_device)


def test_the_gradients_that_take_atomic_additions_are_refused(monkeypatch):
    table, ids = torch.ones(2, 3, requires_grad=True), torch.tensor([1, 1])
    with (recorder := Recorder(monkeypatch)).recording():
        table.index_select(0, ids).sum().backward()
        functional.embedding(ids, table).sum().backward()
        table[ids].sum().backward()
    refused = [launch.name for launch in recorder.launches if not is_allowed(launch)]
    assert refused == ["index_add", "embedding", "embedding_dense_backward"]


@pytest.mark.slow
@pytest.mark.usefixtures("backward_on_the_device")
@pytest.mark.parametrize("name", ["everything", "sequences", "further", "fusion/fusions"])
def test_a_step_calls_only_the_allowed_operations(name, monkeypatch):
    package = build((Path(__file__).parents[2] / "codegen" / f"{name}.nest").read_text())
    recorder = Recorder(monkeypatch)
    with package.Trainer(device=VirtualDevice()) as trainer:
        batches = list(islice(GeneratedData(trainer.spec, Share(4, 0, 1, 1), seed=0).batches(), 1))
        with recorder.recording():
            list(trainer.train(batches))
    calls = [x for x in recorder.launches if x.operation and x.operation.namespace == "aten"]
    assert {"mm", "sort"} <= {call.name for call in calls}
    assert not {call.name for call in calls if not is_allowed(call)}
