"""Lowers index kernels to loops that numba compiles."""

import ast
import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from nestc_runtime.core.indexing.lowering import Lowering, filled
from nestc_runtime.core.jit import host_kernel
from nestc_runtime.core.simd import count_bits


@host_kernel(allocates=False)
def _quotient(number: int, divisor: int) -> int:
    """A divisor is mostly a count of ranks, and so a power of two, for which a shift is quicker."""
    if divisor > 0 and divisor & (divisor - 1) == 0:
        bits: int = count_bits(np.uint64(divisor - 1))
        return number >> bits
    return number // divisor


class _ToLoop(Lowering):
    loop = "for i in range(first_place, stop_place):\n{body}"
    bounds = "first_place, stop_place"
    names: ClassVar[Mapping[str, object]] = {"np": np, "_quotient": _quotient}

    def compile(self, function: FunctionType, is_kernel: bool) -> Any:
        return host_kernel(allocates=False)(function)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """An unsigned index spares numba its test for a negative one."""
        node.slice = filled("np.uint64({0})", self.visit(node.slice))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_division = isinstance(node.op, ast.FloorDiv)
        return filled("_quotient({0}, {1})", node.left, node.right) if is_division else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_choice = isinstance(node.func, ast.Name) and node.func.id == "where"
        return filled("{1} if {0} else {2}", *node.args) if is_choice else node


@functools.cache
def compiled(function: Callable[..., object], is_kernel: bool = True) -> Any:
    return _ToLoop().lower(function, is_kernel)
