"""Attention to a cached history, under Triton's interpreter, against the host's in float64."""

import pytest
import torch

from nestc_runtime.devices.virtual import interpreter
from tests.codegen.kernels.samples import CACHED, PastCase, load
from tests.support.marks import slow_after

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    interpreter.switch_on()
    return load("triton", [], tmp_path_factory.mktemp("past"), attention=CACHED).ATTENTION


@pytest.mark.parametrize("filled", [0, 37])
@pytest.mark.parametrize("shape", slow_after(1, [CACHED[n] for n in (5, 0, 1, 2, 3, 4)]), ids=str)
def test_new_events_and_candidates_attend_as_on_the_host(kernels, shape, filled):
    case, twin = (PastCase(shape, filled, 35, dtype) for dtype in (torch.float32, torch.float64))
    counts = [33, 0, 2]
    for found, expected in [
        (case.rank(kernels, counts), twin.rank({}, counts)),
        (case.extend(kernels), twin.extend({})),
    ]:
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
