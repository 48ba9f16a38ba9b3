"""Host kernels share their work among torch's threads, and give the same bits on any number."""

import itertools
import math

import numpy as np
import pytest
import torch

from nestc_runtime.core import threads
from nestc_runtime.core.indexing.backend import TORCH
from nestc_runtime.core.indexing.host import HOST
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.fused.gemm import multiply
from tests.codegen.fusion.test_training import train


@pytest.fixture
def use_threads(monkeypatch):
    """With it, any work is worth a thread."""
    before = torch.get_num_threads()
    monkeypatch.setattr(threads, "FLOATS_A_THREAD", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@host_kernel(allocates=False)
def note_share(first, stop, stops, tag):
    stops[first] += stop + tag


def shares_of(floats, count):
    stops = np.zeros(count, np.int64)
    threads.parallel_for(note_share, floats, count, stops, 100)
    return [(first, stop - 100) for first, stop in enumerate(stops.tolist()) if stop]


def test_the_places_are_cut_into_a_share_for_each_thread(use_threads):
    use_threads(3)
    assert shares_of(1, 10) == [(0, 3), (3, 6), (6, 10)]
    assert shares_of(1, 2) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(("count", "floats"), [(1, 100), (3, 0)])
def test_one_thread_or_little_work_is_one_plain_call(use_threads, count, floats):
    use_threads(count)
    assert shares_of(floats, 10) == [(0, 10)]


def test_the_shares_run_at_the_same_time(use_threads):
    @host_kernel
    def meet(first, stop, arrived, met):
        arrived[first] = 1
        for _ in range(10**9):
            if arrived.copy().all():  # the call keeps the load inside the loop
                met[first] = 1
                break

    use_threads(2)
    arrived, met = np.zeros((2, 2), np.int64)
    threads.parallel_for(meet, 1, 2, arrived, met)
    assert met.all()


def test_a_failure_in_any_share_reaches_the_caller(use_threads):
    @host_kernel
    def allocate(first, stop, sizes):
        sizes[first] = np.ones(sizes[first]).sum()

    use_threads(2)
    with pytest.raises(MemoryError):
        threads.parallel_for(allocate, 1, 2, np.array([1, 2**59]))


# Around each edge of a tile, a strip and a block.
SHAPES = [(1, 1, 1), (5, 0, 3), (6, 13, 64), (55, 257, 17), (151, 73, 587), (7, 600, 1)]


@pytest.mark.parametrize("density", [1, 0.3])
@pytest.mark.parametrize(("rows", "terms", "columns"), SHAPES)
def test_the_matrix_product(use_threads, rows, terms, columns, density):
    """Small integers add up exactly. The result's border must stay as it is."""
    torch.manual_seed(0)
    a, b = (
        torch.randint(-9, 9, (rows, terms)).float() * (torch.rand(rows, terms) < density),
        torch.randint(-9, 9, (terms, columns)).float(),
    )

    def layouts(x):
        return x, x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2]

    for left, right, add, count in itertools.product(layouts(a), layouts(b), (False, True), (1, 3)):
        use_threads(count)
        out = torch.full((rows + 12, columns), 7.0)
        expected = out.clone()
        expected[6:-6] = a @ b + 7 * add
        multiply(left, right, out[6:-6], add)
        assert out.equal(expected)


def test_a_product_s_bits_depend_on_neither_threads_nor_other_rows(use_threads):
    a, b = torch.randn(700, 50).T, torch.randn(700, 40)
    whole, part = torch.empty(50, 40), torch.empty(39, 40)
    use_threads(1)
    multiply(a, b, whole, add=False)
    use_threads(3)
    multiply(a[11:], b, part, add=False)
    assert part.equal(whole[11:])


@pytest.mark.parametrize("planted", [1.0, math.inf, math.nan])
def test_skipping_zeros_changes_no_bit_and_hides_no_nan(use_threads, planted):
    """The same rows are multiplied among others of zeros, and among others with none."""
    use_threads(1)
    a, b = torch.randn(60, 200), torch.randn(200, 256)
    a[:6].relu_()
    a[0, 3], b[70, 9] = planted, planted
    among_zeros = torch.cat([a[:6], torch.zeros(54, 200)])
    taken, skipped = torch.empty(60, 256), torch.empty(60, 256)
    multiply(a, b, taken, add=False)
    multiply(among_zeros, b, skipped, add=False)
    torch.testing.assert_close(skipped[:6], taken[:6], rtol=0, atol=0, equal_nan=True)
    assert skipped.isnan().equal((among_zeros[:, :, None] * b).sum(1).isnan())


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("size", [0, 3, 500])
def test_a_counting_sort_is_stable_on_any_number_of_threads(use_threads, count, size):
    use_threads(count)
    labels, values = torch.randint(8, (size,)), torch.randperm(size)
    for given in (None, values):
        found = HOST.counting_sort(labels, 7, given)
        torch.testing.assert_close(found, TORCH.counting_sort(labels, 7, given))


@pytest.mark.slow
def test_training_gives_the_same_bits_on_any_number_of_threads(use_threads):
    results = []
    for count in (1, 2, 3):
        use_threads(count)
        results.append(train(micro_batches=2))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
