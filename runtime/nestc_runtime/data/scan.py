"""Kernels over the bytes of text: splitting plain lines, reading plain cells, and hashing.

Splitting Criteo's rows with `pyarrow.csv` alone takes longer than all of reading them this way.
The first two kernels give up on anything unusual, and leave it to code that can explain itself.
Inner loops index with `np.uintp`, which spares numba's check for a negative index.
"""

import numpy as np
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.data.byte_vectors import WIDTH, copy_until, load_word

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
# One byte eight times over: `0`, what carries a byte above 9 into its high bit, and that bit.
ZEROS, TO_HIGH_BIT, HIGH_BITS = (np.uint64(byte * 0x0101010101010101) for byte in (ZERO, 118, 128))
SAFE_DIGITS = 18  # an integer this long cannot overflow
TILE_ROWS = 64  # read column by column, while their cells stay in the first-level cache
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
    `quote` is -1 where quotes are text. `text` ends in a line feed, and `cells` is as long.
    """
    place = size = count = 0
    while place < len(text):
        column, has_text = 0, False
        while column == 0 or text[np.uintp(place - 1)] != NEWLINE:
            start = size
            while text[np.uintp(place)] == SPACE and separator != SPACE:
                place += 1
            if text[np.uintp(place)] == quote:
                place, size = _copy_quoted(text, place + 1, cells, size)
                if place < 0:
                    return False
            if place + WIDTH <= len(text):
                copied = copy_until(text, place, cells, size, separator)
                place, size = place + copied, size + copied
            while text[np.uintp(place)] != separator and text[np.uintp(place)] != NEWLINE:
                cells[np.uintp(size)] = text[np.uintp(place)]
                place, size = place + 1, size + 1
            has_text = has_text or (size > start and SPACE < cells[start] < DELETE)
            if column < len(wanted) and wanted[np.uintp(column)]:
                ends[np.uintp(count)] = size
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
    rows: Ints,
    ways: Ints,
    missing: NDArray[np.float64],
    ids: Ints,
    floats: NDArray[np.float32],
) -> None:
    """Reads each column in its way, which turns to UNREAD at the first cell that is not plain."""
    for first in range(0, len(rows), TILE_ROWS):
        tile = slice(first, first + TILE_ROWS)
        for column, way in enumerate(ways):
            cells = text, offsets[column:], rows[tile], len(ways)
            if way == AS_FLOAT:
                plain = _read_floats(*cells, missing[column], floats[column, tile])
            elif way == AS_ID:
                plain = _read_ids(*cells, missing[column], ids[column, tile])
            else:
                plain = way == AS_KEY and _read_keys(*cells, missing[column], ids[column, tile])
            if not plain:
                ways[column] = UNREAD


@host_kernel(allocates=False)
def _read_floats(
    text: Bytes,
    offsets: Offsets,
    rows: Ints,
    stride: int,
    missing: float,
    floats: NDArray[np.float32],
) -> bool:
    for sample in range(len(rows)):
        start, stop = _bounds(offsets, rows[sample] * stride)
        plain, count = _few_digits(text, start, stop)
        floats[sample] = missing if start == stop else count
        if not plain:
            plain, floats[sample] = _decimal(text, start, stop)
        if not plain or (np.isnan(missing) and start == stop):
            return False
    return True


@host_kernel(allocates=False)
def _read_ids(
    text: Bytes, offsets: Offsets, rows: Ints, stride: int, missing: float, ids: Ints
) -> bool:
    for sample in range(len(rows)):
        start, stop = _bounds(offsets, rows[sample] * stride)
        plain, ids[sample] = _integer(text, start, stop)
        if start == stop and not np.isnan(missing):
            ids[sample] = missing
        elif not plain:
            return False
    return True


@host_kernel(allocates=False)
def _read_keys(
    text: Bytes, offsets: Offsets, rows: Ints, stride: int, missing: float, keys: Ints
) -> bool:
    for sample in range(len(rows)):
        start, stop = _bounds(offsets, rows[sample] * stride)
        if start == stop:
            keys[sample] = np.int64(FNV_OFFSET) if np.isnan(missing) else np.int64(missing)
            continue
        hashed, highest = _fnv(text, start, stop)
        keys[sample] = hashed if highest > NINE else _key(text, start, stop)
        # Trimming and composing are left to those who know Unicode.
        if highest >= DELETE or min(text[np.uintp(start)], text[np.uintp(stop - 1)]) <= SPACE:
            return False
        if _has_exponent(text, start, stop) and highest > NINE:
            return False
    return True


@host_kernel(allocates=False)
def _bounds(offsets: Offsets, cell: int) -> tuple[int, int]:
    return offsets[np.uintp(cell)], offsets[np.uintp(cell + 1)]


@host_kernel(allocates=False)
def _has_exponent(text: Bytes, start: int, stop: int) -> bool:
    """Whether a cell may be like 9.78031E+12, which deserves a warning."""
    if stop - start < 5:
        return False
    second = text[np.uintp(start + 1)]
    return bool((COMMA <= second <= POINT and second != MINUS) or text[np.uintp(stop - 3)] == PLUS)


@host_kernel(allocates=False)
def fill_keys(text: Bytes, offsets: Offsets, keys: Ints) -> None:
    for cell in range(len(keys)):
        keys[cell] = _key(text, offsets[cell], offsets[cell + 1])


@host_kernel(allocates=False)
def _key(text: Bytes, start: int, stop: int) -> np.int64:
    """An integer's own value, else the 64-bit FNV-1a hash. Checkpoints depend on these values."""
    is_integer, value = _integer(text, start, stop)
    return value if is_integer else _fnv(text, start, stop)[0]


@host_kernel(allocates=False)
def _fnv(text: Bytes, start: int, stop: int) -> tuple[np.int64, np.uint8]:
    """The hash, and the highest byte: a letter rules out an integer more cheaply than reading."""
    key, highest = FNV_OFFSET, np.uint8(0)
    for place in range(np.uintp(start), np.uintp(stop)):
        byte = text[place]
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
def _few_digits(text: Bytes, start: int, stop: int) -> tuple[bool, int]:
    """Reads up to eight digits, or none, in one word: they join into pairs, fours and an eight."""
    if stop < 8 or stop - start > 8:
        return start == stop, 0
    half = np.uint64(4 * (8 - (stop - start)))  # of the bits before the cell; 64 is no valid shift
    digits = (load_word(text, stop - 8) ^ ZEROS) & (LARGEST << half << half)
    are_digits = not ((digits + TO_HIGH_BIT) | digits) & HIGH_BITS
    pairs = (digits * TEN + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    fours = (pairs * np.uint64(100) + (pairs >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return are_digits, int(np.uint32(fours * np.uint64(10_000) + (fours >> np.uint64(32))))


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
