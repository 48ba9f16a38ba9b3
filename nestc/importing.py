"""`nestc.compile`: from a program to an imported package, for scripts, notebooks and sweeps."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, cast

from nestc.cluster import Cluster, read_cluster
from nestc.compiler import compile_program
from nestc.prover import Proof
from nestc_dsl import Program, load, parse
from nestc_runtime.core.importing import import_package

PathLike = str | os.PathLike[str]


class CompiledPackage(Protocol):
    """A generated package, imported, with what the compiler found out about it."""

    __name__: str
    Trainer: type[Any]  # a subclass of `nestc.Trainer`, which needs torch
    plan: str  # the text of its schedule.plan
    proof: Proof


def compile(
    program: PathLike | Program | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    source: str | None = None,
    plan: PathLike | None = None,
    cluster: PathLike | Cluster | None = None,
) -> CompiledPackage:
    """Compiles a file, a `Program` or the text `source`, and imports the proved package.

    `overrides` replace constants and settings, as `--set` does. `plan` and `cluster` are the files
    of `--plan` and `--cluster`. Each call makes a new package, and earlier ones stay usable.
    """
    checked = _checked(program, source, overrides or {})
    if not isinstance(cluster, Cluster):
        cluster = read_cluster(_path(cluster))
    built = compile_program(checked, _path(plan), cluster)
    if checked.modules and isinstance(program, str | os.PathLike):
        _find_modules_in(Path(program).expanduser().resolve().parent)
    folder = built.write(Path(tempfile.mkdtemp(dir=_scratch())))
    package = cast(CompiledPackage, import_package(folder))
    package.plan, package.proof = built.files["schedule.plan"], built.proof
    return package


def _checked(
    program: PathLike | Program | None, source: str | None, overrides: Mapping[str, object]
) -> Program:
    if (program is None) == (source is None):
        raise TypeError("nestc.compile takes either a program's path or its text as `source=`")
    texts = {key: as_written(value) for key, value in overrides.items()}
    if isinstance(program, Program):
        if texts:
            raise TypeError("a `Program` is final: give the overrides to `nestc.load` or `parse`")
        return program
    if program is None:
        return parse(cast(str, source), "<source>", texts, origin="<overrides>")
    if isinstance(program, str) and "\n" in program:
        raise TypeError("nestc.compile takes a path; give a program's text as `source=`")
    return load(Path(program).expanduser(), texts, origin="<overrides>")


def as_written(value: object) -> str:
    """A Python value in the language's spelling. A string is taken to be in it already."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_written, value))}]"
    return str(value).lower() if isinstance(value, bool) or value is None else str(value)


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def _find_modules_in(folder: Path) -> None:
    """As for the commands, the code of a `module(...)` may lie beside the program."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@functools.cache
def _scratch() -> str:
    """It lasts as long as the process, since a package's kernels are imported when first needed."""
    folder, owner = tempfile.mkdtemp(prefix="nestc-packages-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a fork inherits this function
            shutil.rmtree(folder, ignore_errors=True)

    return folder
