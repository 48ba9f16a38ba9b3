"""A file that a command writes at its end is checked at its start."""

import os
from collections.abc import Iterable
from pathlib import Path

from nestc_runtime.errors import NestError


def is_picture(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".svg")


def check_writable(path: Path | None, inputs: Iterable[Path | None]) -> None:
    if path is None:
        return
    if path.is_dir():
        raise NestError(f"cannot write {path}: it is a folder")
    if any(each and os.path.realpath(each) == os.path.realpath(path) for each in inputs):
        raise NestError(f"cannot write {path}: this command reads it")
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if nearest != path and not nearest.is_dir():
        raise NestError(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise NestError(f"cannot write {path}: permission denied")
