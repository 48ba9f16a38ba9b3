"""Kernels over the bytes of text: splitting plain lines, reading plain cells, and hashing.

Splitting Criteo's rows with `pyarrow.csv` alone takes longer than all of reading them this way.
The first two kernels give up on anything unusual, and leave it to code that can explain itself.
Inner loops index with `np.uintp`, which spares numba's check for a negative index.
"""

import numpy as np
from numpy.typing import NDArray

from nestc_runtime.core.jit import host_kernel

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int32]

NEWLINE, SPACE, QUOTE, PLUS, COMMA, MINUS, POINT, ZERO, NINE, BACKSLASH, DELETE = (
    b'\n "+,-.09\\\x7f'
)
AS_ID, AS_KEY, AS_FLOAT, UNREAD = range(4)
FNV_OFFSET = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
LARGEST = np.uint64(2**64 - 1)
LARGEST_NEGATED = np.uint64(2**63)
TEN = np.uint64(10)
SAFE_DIGITS = 18  # an integer this long cannot overflow
EXACT_DIGITS = 15  # a double holds any integer this long, and any such power of ten


@host_kernel(allocates=False)
def split_lines(
    text: Bytes,
    separator: int,
    quote: int,
    wanted: NDArray[np.bool_],
    least: int,
    cells: Bytes,
    ends: Offsets,
) -> bool:
    """Copies the wanted cells of each line to `cells`, and notes where each ends.

    False unless each line is a row: at least `least` cells, with some text, none beyond `wanted`.
    `quote` is -1 where quotes are text.
    """
    place = size = count = 0
    while place < len(text):
        column, has_text = 0, False
        while column == 0 or text[place - 1] != NEWLINE:
            start = size
            while text[place] == SPACE and separator != SPACE:
                place += 1
            if text[place] == quote:
                place, size = _copy_quoted(text, place + 1, cells, size)
                if place < 0:
                    return False
            while text[np.uintp(place)] != separator and text[np.uintp(place)] != NEWLINE:
                cells[np.uintp(size)] = text[np.uintp(place)]
                place, size = place + 1, size + 1
            has_text = has_text or (size > start and SPACE < cells[start] < DELETE)
            if column < len(wanted) and wanted[column]:
                ends[count] = size
                count += 1
            elif column < len(wanted) or size == start:
                size = start
            else:
                return False
            place, column = place + 1, column + 1
        if column < least or not has_text:
            return False
    return True


@host_kernel(allocates=False)
def _copy_quoted(text: Bytes, place: int, cells: Bytes, size: int) -> tuple[int, int]:
    """The place after the closing quote, and the new size.

    The place is -1 if the line ends first, or the cell holds Spark's `\\"` or the NUL for `::`.
    """
    while text[place] != NEWLINE and text[place] != 0:
        if text[place] == QUOTE:
            if text[place - 1] == BACKSLASH:
                break
            place += 1
            if text[place] != QUOTE:
                return place, size
        cells[size] = text[place]
        place, size = place + 1, size + 1
    return -1, size


@host_kernel(allocates=False)
def read_plain(
    text: Bytes,
    offsets: Offsets,
    rows: NDArray[np.int64],
    ways: NDArray[np.int64],
    missing: NDArray[np.float64],
    ids: NDArray[np.int64],
    floats: NDArray[np.float32],
) -> None:
    """Reads each column in its way, which turns to UNREAD at the first cell that is not plain."""
    for column, way in enumerate(ways):
        for sample, row in enumerate(rows):
            place = row * len(ways) + column
            start, stop = offsets[np.uintp(place)], offsets[np.uintp(place + 1)]
            plain = way != UNREAD
            if start == stop and not np.isnan(missing[column]):
                ids[column, sample] = floats[column, sample] = missing[column]
            elif way == AS_FLOAT:
                plain, floats[column, sample] = _decimal(text, start, stop)
            elif way == AS_ID:
                plain, ids[column, sample] = _integer(text, start, stop)
            elif way == AS_KEY:
                hashed, highest = _fnv(text, start, stop)
                ids[column, sample] = hashed if highest > NINE else _key(text, start, stop)
                if start < stop:  # trimming and composing are left to those who know Unicode
                    plain = highest < DELETE and text[start] > SPACE and text[stop - 1] > SPACE
                    plain = plain and not (highest > NINE and _has_exponent(text, start, stop))
            if not plain:
                ways[column] = UNREAD
                break


@host_kernel(allocates=False)
def _has_exponent(text: Bytes, start: int, stop: int) -> bool:
    """Whether a cell may be like 9.78031E+12, which deserves a warning."""
    if stop - start < 5:
        return False
    second = text[np.uintp(start + 1)]
    return bool((COMMA <= second <= POINT and second != MINUS) or text[np.uintp(stop - 3)] == PLUS)


@host_kernel(allocates=False)
def fill_keys(text: Bytes, offsets: Offsets, keys: NDArray[np.int64]) -> None:
    for cell in range(len(keys)):
        keys[cell] = _key(text, offsets[cell], offsets[cell + 1])


@host_kernel(allocates=False)
def _key(text: Bytes, start: int, stop: int) -> np.int64:
    """An integer's own value, else the 64-bit FNV-1a hash. Checkpoints depend on these values."""
    is_integer, value = _integer(text, start, stop)
    return value if is_integer else _fnv(text, start, stop)[0]


@host_kernel(allocates=False)
def _fnv(text: Bytes, start: int, stop: int) -> tuple[np.int64, int]:
    """The hash, and the highest byte: a letter rules out an integer more cheaply than reading."""
    key, highest = FNV_OFFSET, 0
    for place in range(start, stop):
        byte = text[np.uintp(place)]
        key = (key ^ np.uint64(byte)) * FNV_PRIME
        highest = max(highest, byte)
    return np.int64(key), highest


@host_kernel(allocates=False)
def _integer(text: Bytes, start: int, stop: int) -> tuple[bool, np.int64]:
    """Reads `0` or `-?[1-9][0-9]*`, then perhaps `.0`, from -2^63 to 2^64 - 1, wrapping."""
    if stop - start > 2 and text[stop - 2] == POINT and text[stop - 1] == ZERO:
        stop -= 2
    negative = start < stop and text[start] == MINUS
    first = start + 1 if negative else start
    if first == stop or (text[first] == ZERO and stop - start > 1):
        return False, np.int64(0)
    value, limit = np.uint64(0), LARGEST_NEGATED if negative else LARGEST
    for place in range(first, stop):
        digit = np.uint64(text[place]) - np.uint64(ZERO)
        if digit >= TEN or (place - first >= SAFE_DIGITS and value > (limit - digit) // TEN):
            return False, np.int64(0)
        value = value * TEN + digit
    return True, np.int64(np.uint64(0) - value if negative else value)


@host_kernel(allocates=False)
def _decimal(text: Bytes, start: int, stop: int) -> tuple[bool, float]:
    """Reads a short decimal. Both sides of the division are exact, so it is rounded correctly."""
    negative = start < stop and text[start] == MINUS
    value, digits, scale = 0, 0, 0
    for place in range(start + 1 if negative else start, stop):
        digit = int(np.int64(text[place])) - ZERO
        if 0 <= digit < 10 and digits < EXACT_DIGITS:
            value, digits, scale = value * 10 + digit, digits + 1, scale * 10
        elif text[place] == POINT and not scale:
            scale = 1
        else:
            return False, 0.0
    number = value / max(scale, 1)
    return digits > 0, -number if negative else number
