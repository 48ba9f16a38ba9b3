"""The host's float32 matrix product, blocked for the caches as in Goto and van de Geijn (2008).

The libraries behind `torch.mm` choose the order of a sum by the number of threads, and MKL is slow
on AMD's processors. Here each element adds up its terms in order, `_DEPTH` at a time, so its bits
depend only on its own row and column of the factors.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.jit import arrays, host_kernel
from nestc_runtime.core.simd import CACHE_LINE, load, prefetch, scratch, store, zeros
from nestc_runtime.core.threads import parallel_for

Matrix = NDArray[np.float32]

# A tile of the result fills three quarters of the vector registers.
_ROWS, _COLUMNS = 6, 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
_DEPTH, _WIDTH = 128, 512  # of a block of the right factor, which stays in the second-level cache
_STRIP = 8 * _ROWS  # rows of a transposed left factor that are copied at once: three cache lines
_AHEAD = 8  # how many rows before its turn one is prefetched
_LINE = CACHE_LINE // 4  # floats
_TERMS_A_FLOAT = 8  # multiplying that many takes about as long as reading a float from memory


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`out = left @ right`, or `+=`. `out` is contiguous, and a factor is best so or transposed."""
    (a, a_transposed), (b, b_transposed) = _stored(left), _stored(right)
    tiles, floats = -(-len(out) // _ROWS), _ROWS * right.numel() // _TERMS_A_FLOAT
    parallel_for(_multiply, floats, tiles, a, a_transposed, b, b_transposed, *arrays(out), add)


def _stored(matrix: Tensor) -> tuple[NDArray[np.generic], bool]:
    """The matrix or its transpose, whichever is contiguous, and whether it is the transpose."""
    (array,) = arrays(matrix)
    return (array.T, True) if np.isfortran(array) else (np.ascontiguousarray(array), False)


@host_kernel
def _multiply(
    first: int,
    stop: int,
    a: Matrix,
    a_transposed: bool,
    b: Matrix,
    b_transposed: bool,
    out: Matrix,
    add: bool,
) -> None:
    """Each place is `_ROWS` rows of the result."""
    terms, columns = a.shape[0] if a_transposed else a.shape[1], out.shape[1]
    end = min(stop * _ROWS, len(out))
    panels, strip, edge = scratch(_DEPTH * _WIDTH), scratch(_DEPTH * _STRIP), scratch(_COLUMNS)
    for column in range(0, columns, _WIDTH):
        width = min(_WIDTH, columns - column)
        across = -(-width // _COLUMNS)
        for term in range(0, max(terms, 1), _DEPTH):
            depth, adds = min(_DEPTH, terms - term), add or term > 0
            _pack_panels(b, b_transposed, term, depth, column, width, panels)
            for row in range(first * _ROWS, end, _ROWS):
                height, within = min(_ROWS, end - row), (row - first * _ROWS) % _STRIP
                if a_transposed and not within:
                    _pack_strip(a, term, depth, row, min(_STRIP, end - row), strip)
                for j in range(0, width, _COLUMNS):
                    at = row * columns + column + j
                    for i in range(_ROWS):
                        prefetch(out, at + i * columns, _COLUMNS)
                    if a_transposed:
                        sums = _tile(strip, within * depth, 1, _ROWS, height, panels, j, depth)
                    else:
                        for i in range(j // _COLUMNS, _ROWS, across):  # a share of the next rows
                            prefetch(a, (row + _ROWS + i) * terms + term, _DEPTH)
                        sums = _tile(a, row * terms + term, terms, 1, height, panels, j, depth)
                    for i in range(_ROWS):
                        if i < height:
                            _put(sums[i], out, at + i * columns, width - j, adds, edge)


@host_kernel(allocates=False)
def _tile(
    a: Matrix, at: int, pitch: int, step: int, height: int, panels: Matrix, column: int, depth: int
) -> Any:
    """A tile's sums. Its rows of `a` are `pitch` apart, and each one's terms `step` apart.

    Rows past `height` repeat the last, so that the loop has no branch.
    """
    last = height - 1
    row1, row2, row3 = min(1, last) * pitch, min(2, last) * pitch, min(3, last) * pitch
    row4, row5 = min(4, last) * pitch, min(5, last) * pitch
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zeros(_COLUMNS)
    place = column * depth
    for _ in range(depth):
        for line in range(0, _COLUMNS, _LINE):
            prefetch(panels, place + _AHEAD * _COLUMNS + line, 1)
        b = load(panels, place, _COLUMNS)
        sum0 += load(a, at, 1) * b
        sum1 += load(a, at + row1, 1) * b
        sum2 += load(a, at + row2, 1) * b
        sum3 += load(a, at + row3, 1) * b
        sum4 += load(a, at + row4, 1) * b
        sum5 += load(a, at + row5, 1) * b
        at, place = at + step, place + _COLUMNS
    return sum0, sum1, sum2, sum3, sum4, sum5


@host_kernel(allocates=False)
def _put(sums: Any, out: Matrix, at: int, width: int, adds: bool, edge: Matrix) -> None:
    """Writes one row of a tile. One that overhangs the result passes through `edge`."""
    if width >= _COLUMNS:
        store(out, at, sums + load(out, at, _COLUMNS) if adds else sums)
        return
    store(edge, 0, sums)
    for j in range(width):
        one = load(edge, j, 1)
        store(out, at + j, one + load(out, at + j, 1) if adds else one)


@host_kernel(allocates=False)
def _pack_panels(
    b: Matrix, transposed: bool, term: int, depth: int, column: int, width: int, panels: Matrix
) -> None:
    """Copies a block of the right factor as panels `[depth, _COLUMNS]`, padded with zeros."""
    pitch, whole = b.shape[1], width - width % _COLUMNS
    for k in range(depth if whole < width else 0):
        store(panels, whole * depth + k * _COLUMNS, zeros(_COLUMNS))
    if transposed:
        for j in range(width):
            source, target = (column + j) * pitch + term, (j - j % _COLUMNS) * depth + j % _COLUMNS
            prefetch(b, source + _AHEAD * pitch, _DEPTH)
            for k in range(depth):
                store(panels, target + k * _COLUMNS, load(b, source + k, 1))
        return
    for k in range(depth):
        source = (term + k) * pitch + column
        for j in range(0, whole, _COLUMNS):
            prefetch(b, source + _AHEAD * pitch + j, _COLUMNS)
            store(panels, j * depth + k * _COLUMNS, load(b, source + j, _COLUMNS))
        for j in range(whole, width):
            store(panels, whole * depth + k * _COLUMNS + j - whole, load(b, source + j, 1))


@host_kernel(allocates=False)
def _pack_strip(a: Matrix, term: int, depth: int, row: int, height: int, strip: Matrix) -> None:
    """Copies rows of a transposed left factor as panels `[depth, _ROWS]`.

    Where they lie, a tile's terms may be a power of two apart, and so share a set of the cache.
    """
    pitch, whole = a.shape[1], height - height % _ROWS
    for k in range(depth):
        source = (term + k) * pitch + row
        prefetch(a, source + 2 * _AHEAD * pitch, _STRIP)
        for i in range(0, whole, _ROWS):
            store(strip, i * depth + k * _ROWS, load(a, source + i, _ROWS))
        for i in range(whole, height):
            store(strip, whole * depth + k * _ROWS + i - whole, load(a, source + i, 1))
