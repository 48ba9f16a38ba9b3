"""The Triton kernels as NVIDIA's compiler builds them. Nothing is run."""

import math
import os
import re
import subprocess
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from nestc_codegen.kernels.attention import Attention, Form
from nestc_codegen.kernels.formulas import Pairs
from nestc_codegen.kernels.tiles import device_tile
from tests.codegen.fusion.samples import FUSED
from tests.codegen.kernels.launches import compile_all
from tests.codegen.kernels.samples import ATTENTION, CACHED, OPTIONS, group, with_every_width

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.timeout(900)

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
SHARED_MEMORY = 99 * 1024  # that a program may have on every GPU since sm_80
THREADS = 4 * 32
WIDTHS = {"sm_80": 12, "sm_90": 300, "sm_100": 64}  # padded, several tiles, and exact
HALVES = {"sm_80": "fp16", "sm_90": "bf16", "sm_100": "bf16"}


def share_of(target, kernels):
    """Compiling takes time, so the targets share the kernels out, but for .ci/every-width."""
    step = 1 if os.environ.get("NESTC_TEST_EVERY_WIDTH") else len(WIDTHS)
    return [*kernels][[*WIDTHS].index(target) % step :: step]


@pytest.fixture(scope="module", params=WIDTHS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(target, tmp_path_factory):
    groups = [group(optimizer, WIDTHS[target]) for optimizer in OPTIONS]
    groups.append(group("adagrad", WIDTHS[target], HALVES[target], "stochastic", l2=0.5))
    groups = with_every_width(*groups, group("sgd", WIDTHS[target], HALVES[target]))
    fused = dict(share_of(target, FUSED.items()))
    return compile_all(
        groups, tmp_path_factory.mktemp(target), target, fused=fused, picked=[WIDTHS[target]]
    )


@pytest.fixture(scope="module")
def attention(target, tmp_path_factory):
    shapes = share_of(target, CACHED + ATTENTION[6:])
    compiled = compile_all([], tmp_path_factory.mktemp(target), target, attention=shapes)
    assert len(compiled) == sum(3 + bool(shape.form.biases) + shape.cached for shape in shapes)
    return compiled


def assert_no_spill(kernel):
    usage = subprocess.check_output([CUOBJDUMP, "-res-usage", kernel.file("cubin")], text=True)
    assert re.findall(r"\b(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], kernel.name


@pytest.mark.slow
def test_no_register_spills(kernels, attention):
    for kernel in (*kernels, *attention):
        assert_no_spill(kernel)


@pytest.mark.slow
def test_rows_move_128_bits_at_a_time(kernels):
    """Single floats are left for scales, norms and row state: fewer than one tile would take."""
    for kernel in kernels:
        if kernel.dim % 4 == 0 and kernel.dtype == "fp32" and "pairs" not in kernel.name:
            ptx = kernel.file("ptx").read_text()
            accesses = Counter(re.findall(r"\b(ld|st)\.global\S*?(\.v\d)?\.[bf]32", ptx))
            assert accesses["ld", ".v4"], kernel.name
            assert not accesses["ld", ".v2"] + accesses["st", ".v2"], kernel.name
            one_tile = math.prod(device_tile(kernel.dim)) / THREADS
            assert max(accesses["ld", ""], accesses["st", ""]) < one_tile, kernel.name


def test_paired_vectors_move_128_bits_at_a_time(tmp_path):
    """Their products, which lie in a triangle, are single floats."""
    forward, backward = compile_all([], tmp_path, "sm_90", fused={Pairs(64, (1, 26)): "pairs"})
    assert not re.search(r"ld\.global(?!\S*\.v4)", forward.file("ptx").read_text())
    assert not re.search(r"st\.global(?!\S*\.v4)", backward.file("ptx").read_text())


@pytest.mark.slow
def test_16_bit_rows_move_four_or_more_at_a_time(kernels):
    halves = [kernel for kernel in kernels if kernel.dtype != "fp32"]
    assert halves
    for kernel in halves:
        accesses = re.findall(r"\b(?:ld|st)\.global\S*", kernel.file("ptx").read_text())
        narrow = [access for access in accesses if re.search(r"(?<!\.v[48])\.b16", access)]
        assert kernel.dim % 4 or not narrow, kernel.name


@pytest.mark.slow
def test_arithmetic_is_exact_and_ordered(kernels):
    for kernel in kernels:
        loose = re.findall(r"\.approx|div\.full|\b(?:atom|red)\.", kernel.file("ptx").read_text())
        assert not loose, kernel.name


@pytest.mark.slow
def test_attention_multiplies_in_fp32_and_adds_in_order(attention):
    """Tensor cores would round to TF32. `ex2.approx` is what CUDA's own `expf` is made of."""
    for kernel in attention:
        ptx = kernel.file("ptx").read_text()
        assert "fma.rn.f32" in ptx, kernel.name
        loose = re.findall(r"mma|tf32|(?<!ex2)\.approx|div\.full|\b(?:atom|red)\.", ptx)
        assert not loose, kernel.name


# For each precision, the forms and widths that take the most registers.
CROWDED = [("bf16", "hstu", 128), ("bf16", "fuxi", 64), ("tf32", "fuxi", 64)]
if os.environ.get("NESTC_TEST_EVERY_WIDTH"):
    CROWDED = [*product(("bf16", "tf32"), ("hstu", "fuxi", "softmax"), (16, 32, 64, 128, 256))]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "kind", "dim"), CROWDED)
def test_attention_at_a_lower_precision_runs_on_tensor_cores(precision, kind, dim, tmp_path):
    shape = Attention(Form(kind, timed=True), heads=4, dim=dim)
    compiled = compile_all([], tmp_path, "sm_90", attention=[shape], precision=precision)
    assert len(compiled) == 4
    for kernel in compiled:
        ptx = kernel.file("ptx").read_text()
        assert re.search(rf"wgmma\.mma_async\S*\.f32\.{precision}\.{precision}", ptx), kernel.name
        assert not re.search(r"\b(?:atom|red)\.", ptx), kernel.name
        assert int(kernel.file("shared").read_text()) <= SHARED_MEMORY, kernel.name
        assert_no_spill(kernel)
