"""The host's float32 matrix product, blocked for the caches as in Goto and van de Geijn (2008).

The libraries behind `torch.mm` choose the order of a sum by the number of threads, and MKL is slow
on AMD's processors. Here each element adds up its terms in order, `_DEPTH` at a time, so its bits
depend only on its own row and column of the factors.

A ReLU zeroes about half of its results and of their gradients. Where the left factor has that many
zeros, their terms are skipped, as in SparseTrain (Gong et al., 2020). That changes no sum.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.jit import arrays, host_kernel
from nestc_runtime.core.simd import (
    count_bits,
    load,
    lowest_bit,
    nonzero_bits,
    prefetch,
    scratch,
    store,
    zeros,
)
from nestc_runtime.core.threads import parallel_for
from nestc_runtime.fused.packing import Factor, Matrix, pack, unpack

_Target = tuple[Matrix, int, bool]
"""A matrix, the place of a block's first element in it, and whether the block is added to."""

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# A tile of the result fills three quarters of the vector registers.
_ROWS, _COLUMNS = 6, 64 if _HAS_AVX512 else 16
# A panel of the right factor stays in the first-level cache, and a row of it fills 8 registers.
_DEPTH, _PANEL = 64, 128 if _HAS_AVX512 else 64
_WIDTH = 512  # of the panels that are packed together, and stay in the second-level cache
_STRIP = 24 * _ROWS  # rows of the left factor that are packed together
_SKIPPING_COST = 1.3  # of a term in `_by_rows`, as a multiple of its cost in `_by_tiles`
_TERMS_A_FLOAT = 8  # multiplying that many takes about as long as reading a float from memory


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`out = left @ right`, or `+=`. `out` is contiguous, and a factor is best so or transposed."""
    tiles, floats = -(-len(out) // _ROWS), _ROWS * right.numel() // _TERMS_A_FLOAT
    parallel_for(_multiply, floats, tiles, _stored(left), _stored(right), *arrays(out), add)


def _stored(matrix: Tensor) -> tuple[NDArray[np.generic], bool]:
    (array,) = arrays(matrix)
    return (array.T, True) if np.isfortran(array) else (np.ascontiguousarray(array), False)


@host_kernel
def _multiply(first: int, stop: int, left: Factor, right: Factor, out: Matrix, add: bool) -> None:
    """Each place is `_ROWS` rows of the result. A block that overhangs it goes by way of `edge`."""
    terms, columns = left[0].shape[0 if left[1] else 1], out.shape[1]
    end = min(stop * _ROWS, len(out))
    panels, strip = scratch(_DEPTH * _WIDTH), scratch(_STRIP * _DEPTH)
    edge, nonzeros = scratch(_STRIP * _PANEL).reshape(_STRIP, _PANEL), np.empty(_STRIP, np.uint64)
    strip[:] = 0  # a tile may read past the last row, and a stray subnormal would slow it
    for column in range(0, columns, _WIDTH):
        width = min(_WIDTH, columns - column)
        for term in range(0, max(terms, 1), _DEPTH):
            depth, adds = min(_DEPTH, terms - term), add or term > 0
            is_finite = _pack_panels(right, term, depth, column, width, panels)
            for row in range(first * _ROWS, end, _STRIP):
                height = min(_STRIP, end - row)
                pack(left, (row, term, height, depth), strip, 0, _DEPTH)
                cost = _SKIPPING_COST * _PANEL * _find_nonzeros(strip, height, nonzeros)
                for j in range(0, width, _PANEL):
                    panel, across = panels[j * _DEPTH :], min(_PANEL, width - j)
                    skips = is_finite and cost < height * depth * across
                    fits = across == _PANEL and (skips or height % _ROWS == 0)
                    target = (out, row * columns + column + j, adds) if fits else (edge, 0, False)
                    if skips:
                        _by_rows(strip, nonzeros[:height], panel, target)
                    else:
                        _by_tiles(strip, height, depth, panel, across, target)
                    if not fits:
                        unpack(edge, out, (row, column + j, height, across), adds)


@host_kernel(allocates=False)
def _pack_panels(
    right: Factor, term: int, depth: int, column: int, width: int, panels: Matrix
) -> bool:
    """Returns whether all of it is finite. If not, even a term with a zero may change a sum."""
    found = zeros(_DEPTH)
    for j in range(0, width, _PANEL):
        pack(right, (term, column + j, depth, min(_PANEL, width - j)), panels, j * _DEPTH, _PANEL)
        for at in range(j * _DEPTH, j * _DEPTH + depth * _PANEL, _DEPTH):
            found += 0 * load(panels, at, _DEPTH)
    return not nonzero_bits(found)


@host_kernel(allocates=False)
def _find_nonzeros(strip: Matrix, height: int, nonzeros: NDArray[np.uint64]) -> int:
    """Gives each row a word, with a bit for each term that is not zero. Returns their number."""
    count = 0
    for i in range(height):
        nonzeros[i] = nonzero_bits(load(strip, i * _DEPTH, _DEPTH))
        count += count_bits(nonzeros[i])
    return count


@host_kernel(allocates=False)
def _by_rows(strip: Matrix, nonzeros: NDArray[np.uint64], panel: Matrix, target: _Target) -> None:
    """Skips the zeros, but must load a vector of the panel for each multiplication."""
    out, at, adds = target
    for i in range(len(nonzeros)):
        prefetch(out, at + (i + 2) * out.shape[1], _PANEL)
        sums, terms = zeros(_PANEL), nonzeros[i]
        while terms:
            term = lowest_bit(terms)
            sums += load(strip, i * _DEPTH + term, 1) * load(panel, term * _PANEL, _PANEL)
            terms &= terms - np.uint64(1)
        place = at + i * out.shape[1]
        store(out, place, sums + load(out, place, _PANEL) if adds else sums)


@host_kernel(allocates=False)
def _by_tiles(
    strip: Matrix, height: int, depth: int, panel: Matrix, width: int, target: _Target
) -> None:
    """Takes every term, and uses each vector that it loads for `_ROWS` rows."""
    out, at, adds = target
    for i in range(0, height, _ROWS):
        for j in range(0, width, _COLUMNS):
            for n in range(_ROWS):
                prefetch(out, at + (i + n) * out.shape[1] + j, _COLUMNS)
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zeros(_COLUMNS)
            for term in range(depth):
                a, b = i * _DEPTH + term, load(panel, term * _PANEL + j, _COLUMNS)
                sum0 += load(strip, a, 1) * b
                sum1 += load(strip, a + _DEPTH, 1) * b
                sum2 += load(strip, a + 2 * _DEPTH, 1) * b
                sum3 += load(strip, a + 3 * _DEPTH, 1) * b
                sum4 += load(strip, a + 4 * _DEPTH, 1) * b
                sum5 += load(strip, a + 5 * _DEPTH, 1) * b
            tile = sum0, sum1, sum2, sum3, sum4, sum5
            for n in range(_ROWS):
                place = at + (i + n) * out.shape[1] + j
                store(out, place, tile[n] + load(out, place, _COLUMNS) if adds else tile[n])
