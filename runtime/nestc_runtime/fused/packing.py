"""Copies blocks of a matrix product between their own layout and a packed one."""

import numpy as np
from numpy.typing import NDArray

from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.simd import load, prefetch, store, transposed, zeros

Matrix = NDArray[np.float32]
Factor = tuple[Matrix, bool]
"""A matrix or its transpose, whichever is contiguous, and whether it is the transpose."""
Block = tuple[int, int, int, int]
"""Its first row and column, its height and its width."""

_AHEAD = 8  # how many rows before its turn one is prefetched


@host_kernel(allocates=False)
def pack(factor: Factor, block: Block, packed: Matrix, at: int, lanes: int) -> None:
    """Copies a block as rows of `lanes` floats, padded with zeros. `lanes` is a literal."""
    (matrix, is_transposed), (row, column, height, width) = factor, block
    pitch = matrix.shape[1]
    down, across = (1, pitch) if is_transposed else (pitch, 1)
    source = row * down + column * across
    if width == lanes and not is_transposed:
        for i in range(height):
            prefetch(matrix, source + (i + _AHEAD) * pitch, lanes)
            store(packed, at + i * lanes, load(matrix, source + i * pitch, lanes))
        return
    for i in range(height if width < lanes else 0):
        store(packed, at + i * lanes, zeros(lanes))
    tall, wide = height - height % 8, width - width % 8
    for j in range(0, wide, 8):
        for i in range(0, tall, 8):
            corner = source + i * down + j * across
            for n in range(8 * is_transposed):
                prefetch(matrix, corner + (_AHEAD + n) * pitch, 1)
            square = (
                load(matrix, corner, 8),
                load(matrix, corner + pitch, 8),
                load(matrix, corner + 2 * pitch, 8),
                load(matrix, corner + 3 * pitch, 8),
                load(matrix, corner + 4 * pitch, 8),
                load(matrix, corner + 5 * pitch, 8),
                load(matrix, corner + 6 * pitch, 8),
                load(matrix, corner + 7 * pitch, 8),
            )
            square = transposed(square) if is_transposed else square
            for n in range(8):
                store(packed, at + (i + n) * lanes + j, square[n])
    for i in range(height):
        for j in range(wide if i < tall else 0, width):
            store(packed, at + i * lanes + j, load(matrix, source + i * down + j * across, 1))


@host_kernel(allocates=False)
def unpack(packed: Matrix, out: Matrix, block: Block, adds: bool) -> None:
    """Writes the top left corner of `packed` to a block of `out`, or adds it."""
    row, column, height, width = block
    for i in range(height):
        source, target = i * packed.shape[1], (row + i) * out.shape[1] + column
        for j in range(0, width - 7, 8):
            some = load(packed, source + j, 8)
            store(out, target + j, some + load(out, target + j, 8) if adds else some)
        for j in range(width - width % 8, width):
            one = load(packed, source + j, 1)
            store(out, target + j, one + load(out, target + j, 1) if adds else one)
