"""The kernels' tests against PyTorch, with every launch made on the device that `--device` names.

The inputs and the expected values stay on the CPU. Without the option, the other files cover this.
"""

from collections.abc import Mapping

import pytest
import torch

from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.devices import open_device
from tests.codegen.fusion.samples import FUSED
from tests.codegen.kernels import test_attention as attention
from tests.codegen.kernels import test_fused as fused
from tests.codegen.kernels.samples import (
    ATTENTION,
    GROUPS,
    KERNELS,
    assert_equals_twin,
    label,
    load,
)

pytestmark = pytest.mark.skipif("not config.getoption('--device')", reason="needs --device")


class Moved:
    """Part of a module of kernels, whose calls work on the device's copies of their tensors.

    Whole storages go and come back, so that views stay views, and a write past an end shows.
    """

    def __init__(self, inner, location):
        self._inner, self._location = inner, location

    def __getattr__(self, name):
        return self._wrapped(getattr(self._inner, name))

    def __call__(self, *arguments):
        copies = {}

        def moved(tensor):
            whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            if whole.data_ptr() not in copies:
                copies[whole.data_ptr()] = whole, whole.to(self._location, copy=True)
            storage = copies[whole.data_ptr()][1].untyped_storage()
            view = torch.empty(0, dtype=tensor.dtype, device=self._location)
            return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

        result = self._inner(*map_tensors(moved, arguments))
        for whole, copy in copies.values():
            whole.copy_(copy)
        return self._wrapped(result)

    def _wrapped(self, value):
        if isinstance(value, Mapping):
            return {key: self._wrapped(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return list(map(self._wrapped, value))
        return value if isinstance(value, int | str | None) else Moved(value, self._location)


@pytest.fixture(scope="module")
def location(accelerator):
    return open_device(accelerator, seed=0).location


@pytest.fixture(scope="module")
def module(location, tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    return Moved(load("triton", GROUPS, folder, FUSED, ATTENTION, precision="bf16"), location)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("group", GROUPS, ids=label)
def test_a_table_kernel(module, group, kernel):
    for seed, lengths in enumerate([[], [0, 5, 1, 0], [1, 0, 2] * 25]):
        assert_equals_twin(module.KERNELS[GROUPS.index(group)], group, kernel, lengths, seed)


@pytest.mark.parametrize("name", fused.KERNELS)
def test_a_fused_kernel(module, name):
    fused.compare(module, name, lambda tensor: tensor)


@pytest.mark.parametrize("shape", ATTENTION, ids=attention.label)
def test_attention(module, shape):
    attention.Case(module, shape, attention.LENGTHS).compare(tolerance=1e-5)


@pytest.mark.parametrize("shape", ATTENTION, ids=attention.label)
def test_attention_on_tensor_cores(module, location, shape):
    case = attention.Case(module, shape, attention.LENGTHS)
    case.qkv, case.gradient = case.qkv.bfloat16().float(), case.gradient.bfloat16().float()
    case.kernels = module.training_attention(location)
    case.compare(tolerance=2**-7)
