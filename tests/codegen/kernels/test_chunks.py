"""The Triton kernels sum a long list in chunks, so that no program adds many rows in turn."""

from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

from nestc_codegen.kernels import render
from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.spec import SUM_CHUNK
from tests.codegen.kernels.samples import Arguments, assert_equals_twin, group, load, lose_masks

pytest.importorskip("triton")

GROUP = group("rowwise_adagrad", 128)  # a tile has 8 rows
CHUNKED = ("pool", "reduce", "squared_norms", "update")
# In chunks of 4. `update` skips every third list, whose items are wild.
LENGTHS = [3, 4, 9, 0, 23, 5, 1, 8, 0, 2, 7]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Kernels with chunks of 4, since the interpreter takes a millisecond for each row."""
    interpreter.switch_on()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(render._environment().globals, "SUM_CHUNK", 4)
        return load("triton", [GROUP], tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return load("triton", [GROUP], tmp_path_factory.mktemp("real"))


@pytest.fixture
def whole_numbers(monkeypatch):
    """Their sums are exact in any order."""
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *shape: (4 * randn(*shape)).round())


def watching_chunks(module, monkeypatch):
    watch, launch = lose_masks(monkeypatch), module.launch
    monkeypatch.setattr(module, "launch", lambda *given: (watch(given), launch(*given)))


@pytest.mark.usefixtures("whole_numbers")
@pytest.mark.parametrize("kernel", CHUNKED)
def test_chunked_sums_equal_the_twin_s(small, kernel, monkeypatch):
    watching_chunks(small, monkeypatch)
    assert_equals_twin(small.KERNELS[0], GROUP, kernel, LENGTHS, seed=2)


@pytest.mark.slow
@pytest.mark.usefixtures("whole_numbers")
def test_at_the_real_size_of_a_chunk(real):
    assert_equals_twin(real.KERNELS[0], GROUP, "update", [1, 2 * SUM_CHUNK + 3, SUM_CHUNK], seed=1)


def test_the_bits_of_a_sum_do_not_depend_on_where_its_list_lies(small):
    flat, lists, out = Arguments(GROUP, [23], seed=0).pool()
    items, starts = lists
    results = []
    for shift in (0, 1, 3):
        moved = type(lists)(torch.cat([items[:shift], items]), starts + shift)
        small.KERNELS[0].pool(flat, moved, out)
        results.append(out.clone())
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("kernel", "lengths", "programs"),
    [("update", LENGTHS, 1), ("reduce", LENGTHS, 2), ("pool", [4], 2), ("squared_norms", [2], 2)],
)
def test_longest_loop_is_what_the_interpreter_does(small, kernel, lengths, programs, monkeypatch):
    """Counts each program's loads of the rows that are summed, and of their chunks' sums."""
    from triton.runtime.interpreter import InterpreterBuilder

    arguments = getattr(Arguments(GROUP, lengths, seed=0), kernel)()
    lists = next(each for each in arguments if hasattr(each, "starts"))
    summed, loads, launches = [arguments[2 if kernel == "update" else 0]], Counter(), []
    masked_load, launch = InterpreterBuilder.create_masked_load, small.launch

    def counted_load(builder, pointers, *rest, **options):
        first = int(pointers.data.flat[0])
        if any(0 <= first - each.data_ptr() < each.nbytes for each in summed):
            loads[len(launches), builder.grid_idx] += 1
        return masked_load(builder, pointers, *rest, **options)

    def counted_launch(function, *given):
        launches.append(function)
        if function is small.sum_chunks:
            summed.append([*filter(torch.is_tensor, tree_leaves(given))][-1])
        with monkeypatch.context() as patch:  # `sum_chunks` has a program for each tile
            if function is not small.sum_chunks:
                patch.setattr(small, "settings_for", lambda device: (programs, {}))
            launch(function, *given)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    monkeypatch.setattr(small, "launch", counted_launch)
    monkeypatch.setattr(small, "MAX_PROGRAMS", programs)
    kernels, index = small.KERNELS[0], arguments[1] if kernel == "update" else None
    getattr(kernels, kernel)(*arguments)
    assert len(launches) == 2
    assert small.longest_loop(kernels.tile, lists.starts, index) == max(loads.values())


def test_no_program_adds_more_than_1024_rows_for_a_list_of_140_000(real):
    """Even beside a list with the longest rest. Beyond that, each chunk adds one row."""
    tile = real.KERNELS[0].tile
    lengths = torch.tensor([0, 140_000, SUM_CHUNK - 1, *[4] * 1_000_000])
    assert real.longest_loop(tile, lengths.cumsum(0)) <= 1024
    assert real.longest_loop(tile, torch.tensor([0, 4096 * SUM_CHUNK])) == 4096
    assert real.longest_loop(tile, torch.tensor([7])) == 0
