"""Results go to standard output, for people or as JSON; everything else to standard error."""

import io
import json
import math
import os
import sys
from collections.abc import Mapping


def torchrun_rank() -> int | None:
    """This process's rank, if the user's own torchrun started it."""
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def show(text: str, fields: Mapping[str, object], as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error already is
    if not torchrun_rank():
        print(json.dumps(_finite(fields), allow_nan=False) if as_json else text)


def show_note(text: str) -> None:
    if not torchrun_rank():
        print(f"note: {text}", file=sys.stderr)


def show_error(diagnostic: str, as_json: bool, fields: Mapping[str, object] | None = None) -> None:
    print(diagnostic, file=sys.stderr)
    if as_json:
        show("", {**(fields or {}), "error": diagnostic.removeprefix("error: ")}, as_json)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
