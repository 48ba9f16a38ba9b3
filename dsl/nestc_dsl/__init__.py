"""The `.nest` language: text to a checked `Program`."""

import os
from collections.abc import Mapping
from pathlib import Path

from nestc_dsl.checking.checker import check
from nestc_dsl.checking.constants import Overrides
from nestc_dsl.errors import ProgramError
from nestc_dsl.parsing.parser import parse_program, read_text, source_of
from nestc_dsl.program import Program

__all__ = ["Program", "ProgramError", "load", "parse"]


def load(
    path: str | os.PathLike[str],
    overrides: Mapping[str, str] | None = None,
    *,
    origin: str = "--set",
) -> Program:
    """Reads and checks a file. `overrides` are the command line's `--set KEY=VALUE`."""
    return parse(read_text(Path(path)), os.fspath(path), overrides, origin=origin)


def parse(
    text: str,
    name: str = "<text>",
    overrides: Mapping[str, str] | None = None,
    *,
    origin: str = "--set",
) -> Program:
    """Checks a program's text. Diagnostics call the file `name`, and the overrides `origin`."""
    source = source_of(name, text)
    return check(source, parse_program(source), Overrides(overrides or {}, origin))
