"""The source of an exported model, which runs where nestc is not installed.

It is a generated package's own dense graph, with a copy of each runtime module that the graph
imports. So an operation is written once, and is exported as soon as it exists.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from importlib import resources

from nestc_codegen.package import TEMPLATES
from nestc_codegen.syntax import GENERATED

WEIGHTS = "model.safetensors"
COPIES = "_runtime"
_RUNTIME = "nestc_runtime"
_IMPORT = re.compile(rf"^(\s*from ){_RUNTIME}\b", re.MULTILINE)


def standalone(package: Mapping[str, str]) -> dict[str, str]:
    """The text of each file, by its path, given those of the generated package."""
    files = {name: _from_origins(package[name]) for name in ("spec.py", "dense.py")}
    files["__init__.py"] = TEMPLATES.get_template("exported.py.jinja").render(weights=WEIGHTS)
    unread = list(files.values())
    while unread:
        for path in _imported(unread.pop()):
            source = resources.files(_RUNTIME).joinpath(path)
            if (copy := f"{COPIES}/{path}") not in files and source.is_file():
                files[copy] = source.read_text(encoding="utf-8")
                unread.append(files[copy])
    return {path: _relative(text, path) for path, text in sorted(files.items())}


def _from_origins(source: str) -> str:
    """Imports each name from where it is defined, since `generated` imports the whole runtime."""
    offered = ast.parse(resources.files(_RUNTIME).joinpath("generated.py").read_bytes())
    origins = {
        alias.asname or alias.name: f"from {node.module} import {ast.unparse(alias)}"
        for node in offered.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    return re.sub(
        rf"(?m)^from {GENERATED} import (\([^)]*\)|.*)",
        lambda found: "\n".join(sorted(origins[name] for name in re.findall(r"\w+", found[1]))),
        source,
    )


def _imported(source: str) -> Iterator[str]:
    """Every file of the runtime that its imports could mean."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module:
            top, *inside = node.module.split(".")
            for name in node.names if top == _RUNTIME else ():
                path = [*inside, name.name]
                for depth in range(len(path) + 1):
                    yield "/".join([*path[:depth], "__init__.py"])
                    yield "/".join(path[:depth]) + ".py"


def _relative(source: str, path: str) -> str:
    """So that the folder may be renamed, or put inside another package."""
    return _IMPORT.sub(rf"\1{'.' * (path.count('/') + 1)}{COPIES}", source)
