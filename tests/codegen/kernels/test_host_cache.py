"""Host kernels are compiled once for each text, wherever that text lies."""

import importlib
import shutil
import sys

import numpy as np
import pytest
import torch

from nestc_runtime.core.jit import arrays, host_kernel
from nestc_runtime.core.simd import load

HELPER = """
from nestc_runtime.core.jit import host_kernel

@host_kernel(allocates=False)
def factor():
    return {factor}
"""
KERNEL = """
from nestc_runtime.core.jit import host_kernel
from cached_helper import factor

@host_kernel
def scaled(number):
    return number * factor()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NESTC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    """Writes the modules in a new folder. Returns the kernel's answer, and whether it compiled."""

    def run(factor, name="cached_kernel", neighbours=""):
        folder = tmp_path_factory.mktemp("package")
        (folder / "cached_helper.py").write_text(HELPER.format(factor=factor))
        (folder / f"{name}.py").write_text(neighbours + KERNEL)
        monkeypatch.syspath_prepend(folder)
        kernel = importlib.import_module(name).scaled
        shutil.rmtree(folder)
        answer = kernel(10)
        del sys.modules[name], sys.modules["cached_helper"]
        return answer, "compiled" if kernel.stats.cache_misses else "loaded"

    return run


def test_the_cache_follows_the_text_of_a_kernel_and_of_what_it_calls(cache, run):
    assert [run(2), run(3)] == [(20, "compiled"), (30, "compiled")]
    assert [run(2), run(3)] == [(20, "loaded"), (30, "loaded")]


def test_packages_share_a_kernel_that_they_have_in_common(cache, run):
    assert [run(2), run(2, "another", "OTHER = 1")] == [(20, "compiled"), (20, "loaded")]


def test_the_cache_follows_the_constants_that_a_kernel_names(cache, run):
    assert [run(f"LATER\nLATER = {n}") for n in (2, 3)] == [(20, "compiled"), (30, "compiled")]


def test_a_damaged_file_is_replaced(cache, run):
    run(2)
    for path in cache.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert [run(2), run(2)] == [(20, "compiled"), (20, "loaded")]


@pytest.mark.parametrize("where", [0, 0.3, 0.6, 0.999])
def test_a_file_with_one_flipped_bit_is_replaced(cache, run, where):
    run(2)
    (path,) = cache.rglob("scaled-*.nbc")
    content = bytearray(path.read_bytes())
    content[int(where * len(content))] ^= 4
    path.write_bytes(content)
    assert [run(2), run(2)] == [(20, "compiled"), (20, "loaded")]


def test_a_folder_that_cannot_be_made_only_costs_time(cache, run):
    cache.write_text("a file is in the way")
    assert [run(2), run(2)] == [(20, "compiled"), (20, "compiled")]


def test_kernels_see_the_memory_of_a_tensor_that_needs_gradients():
    tensor = torch.zeros(2, requires_grad=True)
    arrays(tensor)[0][1] = 5
    assert tensor.tolist() == [0, 5]


@pytest.mark.parametrize("array", [np.zeros(8, np.float32)[::2], np.zeros(4, np.float64)])
def test_vectors_come_only_from_contiguous_float32(array):
    @host_kernel(allocates=False)
    def first_row(array):
        load(array, 0, 4)

    with pytest.raises(Exception, match="No implementation of function"):
        first_row(array)
