"""Every generated kernel against its twin; Triton's run under its interpreter."""

import mmap

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from nestc_runtime.tables.kernels import Rows, Segments
from tests.codegen.kernels.samples import GROUPS, label, load
from tests.support.twins import Twin

SPARE = 3  # rows that no kernel is told of, and none may change


@pytest.fixture(scope="module", params=["host", "triton"])
def module(request, tmp_path_factory):
    if request.param == "triton":
        pytest.importorskip("triton")
    return load(request.param, GROUPS, tmp_path_factory.mktemp("kernels"))


def each_group(test):
    return pytest.mark.parametrize("group", GROUPS, ids=label)(test)


def each_case(test):
    """Gives the test the lengths of some lists, and a seed for the rest."""
    drawn = given(
        lengths=st.lists(st.integers(0, 6), min_size=1, max_size=20), seed=st.integers(0, 99)
    )
    edges = example(lengths=[], seed=0)(example(lengths=[0, 0], seed=0)(drawn(test)))
    quick = settings(max_examples=4, derandomize=True, deadline=None, database=None)
    return each_group(quick(edges))


class Arguments:
    """Random arguments for each kernel, one row or list for each length."""

    def __init__(self, group, lengths, seed):
        torch.manual_seed(seed)
        self.group, self.count = group, len(lengths)
        self.starts = torch.tensor([0, *lengths]).cumsum(0)
        self.slots = self.count + SPARE
        self.pitch = group.dim + (4 if group.dim % 4 == 0 else 1)

    def copy(self):
        source, target = self._rows(self.slots), self._rows(self.slots)
        return source, self._repeated(self.count), target, self._distinct()

    def gather(self):
        weights = self._rows(self.slots).weights
        return weights, self._repeated(self.count), self._flat(), self._distinct() * self.pitch

    def pool(self):
        return self._flat(), self._lists(self.pitch), self._rows(self.count).weights

    def reduce(self):
        gradients = self._rows(self.slots).weights
        return gradients, self._lists(1), self._flat(), self._distinct() * self.pitch

    def squared_norms(self):
        return self._flat(), self._lists(self.pitch), torch.randn(self.count)

    def update(self):
        lr, step = float(torch.rand(())), int(torch.randint(1, 9, ()))
        rows, scale = self._rows(self.count), torch.rand(1)
        return rows, self._flat(), self._lists(self.pitch), scale, lr, step

    def _rows(self, count):
        return Rows(torch.randn(count, self.group.dim), torch.rand(count, self.group.state_width))

    def _flat(self):
        return torch.randn(self.slots * self.pitch - self.pitch + self.group.dim)

    def _lists(self, stride):
        return Segments(self._repeated(int(self.starts[-1])) * stride, self.starts)

    def _repeated(self, count):
        return torch.randint(self.slots, (count,))

    def _distinct(self):
        return torch.randperm(self.slots)[: self.count]


def fenced(tensor):
    """A copy with a border, which a write past either end would change."""
    storage = tensor.new_full((tensor.numel() + 256,), 7)
    return storage[128:-128].view_as(tensor).copy_(tensor)


def compare(module, group, kernel, lengths, seed):
    arguments = getattr(Arguments(group, lengths, seed), kernel)()
    results = []
    for kernels in (module.KERNELS[GROUPS.index(group)], Twin(group)):
        copies = tree_map_only(torch.Tensor, fenced, arguments)
        getattr(kernels, kernel)(*copies)
        results.append(tree_map_only(torch.Tensor, lambda view: view._base, copies))
    # Sums run in list order, so all but squares and roots agree to the bit.
    tolerance = 2e-6 if kernel in ("squared_norms", "update") else 0
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


KERNELS = ("copy", "gather", "pool", "reduce", "squared_norms", "update")


@pytest.mark.parametrize("kernel", KERNELS)
@each_case
def test_kernel_equals_its_twin(module, group, kernel, lengths, seed):
    compare(module, group, kernel, lengths, seed)


@pytest.mark.parametrize("kernel", KERNELS)
def test_more_tiles_than_programs(module, kernel, monkeypatch):
    monkeypatch.setattr(module, "MAX_PROGRAMS", 2, raising=False)
    compare(module, GROUPS[4], kernel, lengths=[1, 0, 2] * 110, seed=0)


def untouched(rows, dim):
    """Zeros that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    memory = mmap.mmap(-1, rows * dim * 4, flags=flags)
    return torch.frombuffer(memory, dtype=torch.float32).view(rows, dim)


def test_a_row_past_two_to_the_31_elements(module):
    group = next(group for group in GROUPS if group.optimizer.name == "sgd")
    kernels, dim = module.KERNELS[GROUPS.index(group)], group.dim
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
    kernels.reduce(table, Segments(far, starts), flat, near)
    kernels.reduce(table, Segments(near, starts), flat, far * dim)
    kernels.pool(flat, Segments(far * dim, starts), out)
    assert torch.equal(out, 3 * row)

    kernels.squared_norms(flat, Segments(far * dim, starts), norm)
    assert norm == out.square().sum()

    kernels.update(Rows(out, no_state), flat, Segments(far * dim, starts), torch.ones(1), 2, 1)
    assert torch.equal(out, -3 * row)
