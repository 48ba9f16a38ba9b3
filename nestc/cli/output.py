"""Results go to standard output, for people or as JSON; everything else to standard error."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from nestc_runtime.errors import printable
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
