"""Shows the statements of a generated graph by name in torch's profiler.

The generated code has no marks, so a run without the profiler pays nothing for them. Under the
profiler, Python's line tracing opens a range as the code comes to each statement.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

from torch.profiler import record_function

from nestc_runtime.core.internals import is_profiling
from nestc_runtime.dense.graph import DenseGraph


def naming_statements(graph: DenseGraph) -> AbstractContextManager[None]:
    """Covers the passes of the graph, fused or not, that this thread runs inside the block."""
    return _tracing(graph) if is_profiling() else nullcontext()


@contextmanager
def _tracing(graph: DenseGraph) -> Iterator[None]:
    package = type(graph).__module__.rpartition(".")[0]
    modules = {f"{package}.dense", f"{package}.fused"}
    open_range, open_name = ExitStack(), None

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if frame.f_globals.get("__name__") in modules else None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal open_name
        names = _names_by_line(frame.f_code)
        name = names.get(frame.f_lineno) if event == "line" else None
        if name != open_name:
            open_range.close()
            if name is not None:
                open_range.enter_context(record_function(name))
            open_name = name
        return on_line

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        with open_range:
            yield
    finally:
        sys.settrace(earlier)


@functools.lru_cache(maxsize=32)
def _names_by_line(code: CodeType) -> Mapping[int, str]:
    """An assignment has its variable's name, and a `return` that of its pass, such as `losses`."""
    linecache.checkcache(code.co_filename)  # the package may have been compiled again
    source = "".join(linecache.getlines(code.co_filename))
    names: dict[int, str] = {}
    for function in (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef)):
        for statement in function.body:
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)]):
                    names |= dict.fromkeys(lines, name)
                case ast.Return():
                    names |= dict.fromkeys(lines, function.name)
    return names
