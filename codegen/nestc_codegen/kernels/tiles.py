"""How much of a table each back end works on at once."""

from typing import NamedTuple

from nestc_runtime.spec import DType, Precision

MAX_COLUMNS = 128  # what a processor's vector registers hold, and a warp loads in one instruction
HOST_PREFETCH = 512  # floats asked for ahead of their use, to cover the latency of memory
ROWS_A_LIST = 32  # as a guess, when the host judges whether lists are worth several threads
DEVICE_TILE = 1024  # floats in a Triton program: two 128-bit loads for each of its threads
DEVICE_MIN_COLUMNS = {"fp32": 8, "fp16": 16, "bf16": 16}  # Ascend needs 32 bytes in a last axis
DEVICE_MAX_ROWS = 64  # with their indices, more would not be sure to fit on Ascend's chip
MOST_PAIRED_FLOATS = 4096  # of one sample, in a `dot_interaction`: a third of Ascend's chip or less
ATTENTION_ROWS = 32  # a side of a square of scores, whose exact products take many registers
ATTENTION_DEPTH = 16  # columns that one product sums over: the least that `tl.dot` takes
ATTENTION_MAX_COLUMNS = {"fp32": 32, "tf32": 64, "bf16": 128}  # more would spill registers
TENSOR_CORE_ROWS = 64  # of one product instruction on sm_90


class DeviceTile(NamedTuple):
    rows: int
    columns: int


def rows_ahead(dim: int) -> int:
    """How many rows ahead a host kernel prefetches."""
    return min(32, HOST_PREFETCH // min(dim, MAX_COLUMNS))


def device_tile(dim: int, dtype: DType = "fp32") -> DeviceTile:
    """At least 512 floats: with fewer, two warps would read an element that one of them writes."""
    power_of_two = 1 << (dim - 1).bit_length()
    columns = max(DEVICE_MIN_COLUMNS[dtype], min(power_of_two, MAX_COLUMNS))
    return DeviceTile(min(DEVICE_TILE // columns, DEVICE_MAX_ROWS), columns)


def pairs_tile(vectors: int, dim: int) -> DeviceTile:
    """Holds all of one sample's vectors."""
    return DeviceTile(max(8, 1 << (vectors - 1).bit_length()), device_tile(dim).columns)


def attention_tile(dim: int, precision: Precision) -> DeviceTile:
    """A wider head is shared among programs, each of which computes the scores."""
    columns = min(device_tile(dim).columns, ATTENTION_MAX_COLUMNS[precision])
    rows = ATTENTION_ROWS if precision == "fp32" else TENSOR_CORE_ROWS
    return DeviceTile(rows, max(columns, ATTENTION_DEPTH))
