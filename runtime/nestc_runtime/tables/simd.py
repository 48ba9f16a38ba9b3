"""An alias of `nestc_runtime.core.simd`, which the first generated packages import."""

from nestc_runtime.core.simd import dot, gate, load, prefetch, sqrt, store, zeros

__all__ = ["dot", "gate", "load", "prefetch", "sqrt", "store", "zeros"]
