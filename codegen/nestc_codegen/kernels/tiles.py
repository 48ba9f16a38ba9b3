"""How much of a table each back end works on at once."""

from typing import NamedTuple

MAX_COLUMNS = 128  # what a processor's vector registers hold, and a warp loads in one instruction
HOST_PREFETCH = 512  # floats asked for ahead of their use, to cover the latency of memory
DEVICE_TILE = 1024  # floats in a Triton program: two 128-bit loads for each of its threads
DEVICE_MIN_COLUMNS = 8  # Ascend needs a last axis that is a multiple of 32 bytes


class DeviceTile(NamedTuple):
    rows: int
    columns: int


def rows_ahead(dim: int) -> int:
    """How many rows ahead a host kernel prefetches."""
    return min(32, HOST_PREFETCH // min(dim, MAX_COLUMNS))


def device_tile(dim: int) -> DeviceTile:
    power_of_two = 1 << (dim - 1).bit_length()
    columns = max(DEVICE_MIN_COLUMNS, min(power_of_two, MAX_COLUMNS))
    return DeviceTile(DEVICE_TILE // columns, columns)
