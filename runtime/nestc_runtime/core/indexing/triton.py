"""Lowers index kernels to Triton. Importing this fixes whether Triton compiles or interprets."""

import ast
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any, ClassVar

import triton
import triton.language as tl
from torch import Tensor

from nestc_runtime.core.indexing.backend import IndexKernel
from nestc_runtime.core.indexing.lowering import Lowering, filled

BLOCK = 1024


class _ToTriton(Lowering):
    # Lanes past the end repeat the last place, so only their writes need a mask.
    loop = (
        "lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)\n"
        "i = tl.minimum(lane, count - 1)\n"
        "if count > 0:\n{body}"
    )
    names: ClassVar[Mapping[str, object]] = {"tl": tl, "BLOCK": tl.constexpr(BLOCK)}

    def compile(self, function: FunctionType, is_kernel: bool) -> Any:
        """One compilation serves every size and alignment."""
        parameters = list(inspect.signature(function).parameters) if is_kernel else []
        return triton.jit(function, do_not_specialize=parameters)

    def constant(self, value: int) -> object:
        return tl.constexpr(value)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not isinstance(target := node.targets[0], ast.Subscript):
            return self.generic_visit(node)
        parts = target.value, self.visit(target.slice), self.visit(node.value)
        return ast.Expr(filled("tl.store({0} + {1}, {2}, lane < count)", *parts))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return filled("tl.load({0} + {1})", node.value, self.visit(node.slice))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return filled("tl.where") if node.id == "where" else node


@functools.cache
def in_triton(kernel: IndexKernel) -> Any:
    return _ToTriton().lower(kernel)


def launch(kernel: IndexKernel, count: int, *arguments: Tensor | int) -> None:
    in_triton(kernel)[(max(-(-count // BLOCK), 1),)](count, *arguments)
