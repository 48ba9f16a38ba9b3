"""The kernels that work on ids. The parity tests on `virtual` check their results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nestc_runtime.training.stages  # noqa: F401  (registers the kernels)
from nestc_runtime.core.indexing.backend import DEVICE_KERNELS


@pytest.mark.slow
def test_every_index_kernel_compiles_for_three_generations_of_nvidia():
    script = Path(__file__).with_name("compile_index_kernels.py")
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    built = subprocess.check_output([sys.executable, script], env=compiling, text=True)
    wanted = {f"{x.__name__} {target}" for x in DEVICE_KERNELS for target in (80, 90, 100)}
    assert wanted and set(built.splitlines()) == wanted
