"""Every generated kernel against its twin; Triton's run under its interpreter."""

import mmap

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.tables.rows import DTYPES
from tests.codegen.kernels import samples
from tests.codegen.kernels.samples import (
    GROUPS,
    KERNELS,
    assert_equals_twin,
    label,
    load,
    lose_masks,
)
from tests.support.marks import slow_after


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return load("host", GROUPS, tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    pytest.importorskip("triton")
    return load("triton", GROUPS, tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module", params=["host", "triton"])
def module(request):
    return request.getfixturevalue(request.param)


def compare(module, group, *arguments, **options):
    assert_equals_twin(module.KERNELS[GROUPS.index(group)], group, *arguments, **options)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("group", slow_after(3, GROUPS), ids=label)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(lengths=st.lists(st.integers(0, 6), min_size=1, max_size=20), seed=st.integers(0, 99))
@example(lengths=[], seed=0)
def test_kernel_equals_its_twin(module, group, kernel, lengths, seed):
    compare(module, group, kernel, lengths, seed)


@pytest.mark.parametrize("kernel", KERNELS)
def test_more_rows_than_a_grid_or_a_prefetch_reaches(module, kernel, monkeypatch):
    monkeypatch.setattr(module, "settings_for", lambda device: (2, {}), raising=False)
    compare(module, GROUPS[0], kernel, lengths=[1, 0, 2] * 25)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("group", GROUPS, ids=label)
def test_triton_may_lose_the_mask_of_any_load(triton, group, kernel, monkeypatch):
    compare(triton, group, kernel, lengths=[0, 5, 1, 0], seed=1, watch=lose_masks(monkeypatch))


@pytest.mark.parametrize("kernel", KERNELS)
def test_triton_as_ascend_runs_it(triton, kernel, monkeypatch):
    """Offsets have 32 bits, and a skipped row's lane writes the row that it repeats."""
    monkeypatch.setattr(triton, "variant_for", lambda arguments: (True, True))
    monkeypatch.setattr(interpreter._Accesses, "note", lambda *access: None)
    compare(triton, GROUPS[3], kernel, lengths=[0, 5, 1, 2, 0, 3], watch=lose_masks(monkeypatch))


def test_ascend_keeps_64_bit_offsets_for_an_array_that_needs_them(triton, monkeypatch):
    small = torch.zeros(1)
    assert triton.variant_for([small, 1.0]) == (False, False)
    monkeypatch.setattr(triton, "on_ascend", lambda device: True)
    assert triton.variant_for([small, 1.0]) == (True, True)
    assert triton.variant_for([small, small.expand(2**31)]) == (True, False)


def untouched(rows, dim):
    """Zeros that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    memory = mmap.mmap(-1, rows * dim * 4, flags=flags)
    return torch.frombuffer(memory, dtype=torch.float32).view(rows, dim)


def test_a_row_past_two_to_the_31_elements(module):
    kernels, dim = module.KERNELS[0], GROUPS[0].dim
    far, near = torch.tensor([2**31 // dim + 1]), torch.tensor([0])
    table = untouched(int(far) + 1, dim)
    flat, starts, no_state = table.view(-1), torch.tensor([0, 1]), torch.empty(1, 0)
    row, out, norm = (
        torch.arange(dim, dtype=torch.float32)[None],
        torch.empty(1, dim),
        torch.empty(1),
    )

    kernels.copy(Rows(row, no_state), near, Rows(table, no_state), far)
    kernels.gather(table, far, flat, near)
    kernels.reduce(table, Jagged(far, starts), flat, near)
    kernels.reduce(table, Jagged(near, starts), flat, far * dim)
    kernels.pool(flat, Jagged(far * dim, starts), out)
    assert torch.equal(out, 3 * row)

    kernels.squared_norms(flat, Jagged(far * dim, starts), norm)
    assert norm == out.square().sum()

    arrivals = Jagged(far * dim, starts)
    kernels.update(Rows(table, no_state), far, flat, arrivals, torch.ones(1), 2, 1)
    assert torch.equal(table[far], -3 * row)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("backend", ["host", "triton"])
def test_stochastic_rounding_has_no_bias(backend, dtype, tmp_path):
    """Each column holds one value, some of them subnormal in fp16. Special values stay."""
    pytest.importorskip("triton" if backend == "triton" else "numba")
    torch.manual_seed(0)
    (kernels,) = load(backend, [samples.group("sgd", 8, dtype, "stochastic")], tmp_path).KERNELS
    exact = torch.tensor([1.0003, -77.7, 3e-7, -2e-8, 1.5, 0, -torch.inf, torch.nan])
    largest = torch.finfo(DTYPES[dtype]).max
    exact[4] = largest * 1.0002  # nearer to it than to the next power of two
    index, keys = torch.arange(2000), torch.randint(-(2**63), 2**63 - 1, (2000,))
    rows = Rows(torch.zeros(2000, 8, dtype=DTYPES[dtype]), torch.empty(2000, 0))
    kernels.update(
        rows, index, -exact, Jagged(0 * index, torch.arange(2001)), torch.ones(1), 1, 1, keys
    )
    found = rows.weights.float()
    torch.testing.assert_close(
        found[:, 4:],
        exact[4:].to(DTYPES[dtype]).float().expand(2000, 4),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    low, high = found[:, :4].aminmax(dim=0)
    assert [len(column.unique()) for column in found.T[:4]] == [2] * 4
    assert ((found[:, :4].double().mean(0) - exact[:4]).abs() < 0.04 * (high - low)).all()


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("backend", ["host", "triton"])
def test_an_update_rounds_to_nearest_even(backend, dtype, tmp_path):
    """Ties and their neighbours, subnormals, overflow and NaN; and each is widened exactly."""
    pytest.importorskip("triton" if backend == "triton" else "numba")
    (kernels,) = load(backend, [samples.group("sgd", 128, dtype)], tmp_path).KERNELS
    bits = torch.cat([torch.arange(0, 2**15, 61), torch.tensor([0x7BFF, 0x7F7F])]).short()
    low, high = ((bits + n).view(DTYPES[dtype]).double() for n in (0, 1))
    ties = ((low + high) / 2).float()
    edges = torch.tensor([65519.0, 65520.0, 3.4e38, torch.inf, torch.nan])
    exact = torch.cat([edges, ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties)])
    exact = torch.nn.functional.pad(torch.cat([exact, -exact]), (0, -2 * len(exact) % 128))
    index = torch.arange(len(exact) // 128)
    rows = Rows(torch.zeros(len(index), 128, dtype=DTYPES[dtype]), torch.empty(len(index), 0))
    arrivals, widened = Jagged(index * 128, torch.arange(len(index) + 1)), torch.zeros_like(exact)

    kernels.update(rows, index, -exact, arrivals, torch.ones(1), 1, 1)
    kernels.gather(rows.weights, index, widened, index * 128)
    expected = exact.to(DTYPES[dtype]).float()
    torch.testing.assert_close(widened, expected, rtol=0, atol=0, equal_nan=True)
