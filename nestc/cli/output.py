"""Results go to standard output, for people or as JSON; everything else to standard error."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nestc_runtime.errors import NestError, printable
from nestc_runtime.job.run_log import json_text
from nestc_runtime.job.warnings import diverting_warnings

_CLEAR_LINE = "\r\x1b[2K"  # a progress bar may be on it
_warnings: list[str] = []


def torchrun_rank() -> int | None:
    """This process's rank, if the user's own torchrun or srun started it."""
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Inside, each distinct NestWarning is shown at once, and kept for the command's JSON."""
    _warnings.clear()
    with diverting_warnings(show_warning):
        yield


def show_warning(text: str) -> None:
    if text not in _warnings:
        _warnings.append(text)
        if not torchrun_rank():  # rank 0 hears the others' warnings
            _show_message(f"warning: {text}")


def show(text: str, fields: Mapping[str, object], as_json: bool) -> None:
    _show_result(text, {**fields, "warnings": _warnings}, as_json)


def _show_result(text: str, fields: Mapping[str, object], as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error already is
    if not torchrun_rank():
        print(json_text(fields) if as_json else printable(text))


def show_note(text: str) -> None:
    if not torchrun_rank():
        _show_message(f"note: {text}")


def show_error(diagnostic: str, as_json: bool, fields: Mapping[str, object] | None = None) -> None:
    _show_message(diagnostic)
    if as_json:
        error = {"error": diagnostic.removeprefix("error: ")}
        warned = {"warnings": _warnings} if _warnings else {}
        _show_result("", {**(fields or {}), **error, **warned}, as_json)


def _show_message(text: str) -> None:
    print((_CLEAR_LINE if sys.stderr.isatty() else "") + printable(text), file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def is_picture(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".svg")


def check_writable(path: Path | None, inputs: Iterable[Path | None]) -> None:
    """A file that a command writes at its end is checked at its start."""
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
