"""Rewrites an index kernel's source for a compiler that cannot take it as it is."""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar


class Lowering(ast.NodeTransformer):
    """A back end gives the loop around a kernel's body, and says how to read and write."""

    loop: ClassVar[str]
    """Source that sets `i` for every place, with `{body}` inside it."""
    names: ClassVar[Mapping[str, object]]
    """What that source and the rewritten expressions refer to."""
    bounds: ClassVar[str] = "count"
    """The parameters that tell the loop its places."""

    def compile(self, function: FunctionType, is_kernel: bool) -> Any:
        raise NotImplementedError

    def constant(self, value: int) -> object:
        return value

    def lower(self, function: Callable[..., object], is_kernel: bool = True) -> Any:
        """A kernel takes `bounds` in place of `i`. The functions that it calls are lowered too."""
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        assert isinstance(definition, ast.FunctionDef)
        parameters = [parameter.arg for parameter in definition.args.args]
        statements = definition.body[ast.get_docstring(definition) is not None :]
        body = "\n".join(ast.unparse(self.visit(statement)) for statement in statements)
        if is_kernel:
            parameters[0] = self.bounds
            body = self.loop.format(body=textwrap.indent(body, "    "))
        source = f"def {definition.name}({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}"
        # Triton reads a function's source back, by its file's name.
        file = f"<{type(self).__name__} of {function.__module__}.{definition.name}>"
        linecache.cache[file] = len(source), None, f"{source}\n".splitlines(True), file
        scope: dict[str, Any] = {"__name__": function.__module__, **self.names}
        scope |= self._globals_of(function)
        exec(compile(source, file, "exec"), scope)
        return self.compile(scope.pop(definition.name), is_kernel)

    def _globals_of(self, function: Callable[..., object]) -> dict[str, object]:
        found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        return {
            name: self.constant(value) if isinstance(value, int) else self.lower(value, False)
            for name, value in found.items()
            if isinstance(value, int | FunctionType)
        }


def filled(template: str, *parts: ast.AST) -> ast.expr:
    """An expression, with these in place of its `{0}`, `{1}` and so on."""
    return ast.parse(template.format(*(f"({ast.unparse(x)})" for x in parts)), mode="eval").body
