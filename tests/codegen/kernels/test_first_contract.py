"""A released package's table kernels, once loaded, keep today's contract."""

import pytest

from nestc_runtime.model.package import LoadedPackage
from tests.codegen.kernels.samples import KERNELS, assert_equals_twin
from tests.release import replay


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_released_kernel_equals_its_twin(kernel):
    pytest.importorskip("triton")
    with replay.importing_from(replay.FROZEN / "packages"):
        package = LoadedPackage.named("released_fused", "triton")
    group, kernels = package.spec.groups[0], package.kernels[0]
    assert_equals_twin(kernels, group, kernel, lengths=[0, 5, 1, 0, 2], seed=1)
