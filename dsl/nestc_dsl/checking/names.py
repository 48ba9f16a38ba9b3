"""Rules about the names that a program declares."""

import keyword
import sys
from collections.abc import Iterable

from nestc_dsl.errors import ProgramError
from nestc_dsl.parsing.syntax import Name

# The packages that a generated one runs on: sharing a name would hide one of the two.
_IN_USE = frozenset(
    {"nestc", "nestc_codegen", "nestc_dsl", "nestc_runtime"}
    | {"llvmlite", "numba", "numpy", "pyarrow", "safetensors", "torch", "triton"}
)


def check_unique(names: Iterable[Name], verb: str = "defined") -> None:
    seen: dict[str, Name] = {}
    for name in sorted(names, key=lambda name: name.span.start):
        if name.text in seen:
            cause = f"`{name.text}` is {verb} twice"
            raise ProgramError(
                cause, name.span, f"the first is on line {seen[name.text].span.line}"
            )
        seen[name.text] = name


def check_importable(name: Name) -> None:
    if keyword.iskeyword(name.text) or (name.text.startswith("__") and name.text.endswith("__")):
        reason = "Python reserves that name"
    elif name.text in sys.stdlib_module_names:
        reason = "Python's standard library has a module of that name"
    elif name.text in _IN_USE:
        reason = "the generated code needs the package of that name"
    else:
        return
    raise ProgramError(
        f"a package named `{name.text}` could not be imported: {reason}",
        name.span,
        f"choose another name, such as `{name.text.strip('_') or 'my'}_model`",
    )
