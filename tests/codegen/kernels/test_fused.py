"""Every fused kernel and its gradient against autograd; Triton's run under its interpreter."""

import pytest
import torch

from tests.codegen.fusion.samples import FUSED, case_of
from tests.codegen.kernels.samples import fenced, load, lose_masks

KERNELS = {name: kernel for kernel, name in FUSED.items()}
LENGTHS = [0, 70, 1, 0, 3]  # 70 is more than any tile's rows


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return load("host", [], tmp_path_factory.mktemp("host"), FUSED)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    pytest.importorskip("triton")
    return load("triton", [], tmp_path_factory.mktemp("triton"), FUSED)


def compare(module, name, convert, watch=lambda tensors: None):
    """Results start as 7, so that those which must be added to differ from those overwritten."""
    case = case_of(KERNELS[name], LENGTHS)
    expected = [case.expected, *case.gradients]
    out, *gradients = found = [fenced(torch.full_like(x, 7)) for x in expected]
    for kernel, arguments in (
        (name, [*case.given, out]),
        (f"{name}_backward", [*case.backward_given(out), *gradients]),
    ):
        watch(arguments)
        module.FUSED[kernel](case.count, *map(convert, arguments))
    for ours, theirs, adds in zip(found, expected, case.adds, strict=True):
        torch.testing.assert_close(
            ours._base, fenced(theirs + 7 * adds)._base, rtol=1e-5, atol=2e-5
        )


@pytest.mark.parametrize("name", KERNELS)
def test_on_the_host(host, name):
    compare(host, name, torch.Tensor.numpy)


@pytest.mark.parametrize("name", KERNELS)
def test_in_triton_with_few_programs_and_no_mask_on_any_load(triton, name, monkeypatch):
    monkeypatch.setattr(triton, "settings_for", lambda device: (4, {}))
    compare(triton, name, lambda tensor: tensor, lose_masks(monkeypatch))
