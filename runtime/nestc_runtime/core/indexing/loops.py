"""Lowers index kernels to loops that numba compiles."""

import ast
import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from nestc_runtime.core.indexing.lowering import Lowering, filled
from nestc_runtime.core.jit import host_kernel


class _ToLoop(Lowering):
    loop = "for i in range(first_place, stop_place):\n{body}"
    bounds = "first_place, stop_place"
    names: ClassVar[Mapping[str, object]] = {"np": np}

    def compile(self, function: FunctionType, is_kernel: bool) -> Any:
        return host_kernel(allocates=False)(function)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """An unsigned index spares numba its test for a negative one."""
        node.slice = filled("np.uint64({0})", self.visit(node.slice))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_choice = isinstance(node.func, ast.Name) and node.func.id == "where"
        return filled("{1} if {0} else {2}", *node.args) if is_choice else node


@functools.cache
def compiled(function: Callable[..., object], is_kernel: bool = True) -> Any:
    return _ToLoop().lower(function, is_kernel)
