"""An alias of `nestc_runtime.core.jit`, which the first generated packages import."""

from nestc_runtime.core.jit import arrays, host_kernel

__all__ = ["arrays", "host_kernel"]
