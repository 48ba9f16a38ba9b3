"""Writes a package's table kernels, for the host (numba) and for accelerators (Triton)."""

from nestc_codegen.kernels.optimizers import state_of
from nestc_codegen.kernels.render import render_kernels

__all__ = ["render_kernels", "state_of"]
