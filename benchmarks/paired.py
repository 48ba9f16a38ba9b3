"""What the benchmarks that run in alternating rounds share."""

from collections.abc import Sequence
from statistics import median

# Every system keeps the memory that it frees, so none is timed on page faults.
ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
}


def ratios(over: Sequence[float], under: Sequence[float]) -> list[float]:
    """Round by round, so that a slow minute slows both sides of a ratio."""
    return [a / b for a, b in zip(over, under, strict=False)]


def with_range(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
