"""Files of named numbers, such as a cluster's or a step's costs. Every error names the key."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nestc_runtime.errors import NestError, reporting_os_errors

MAX_BYTES = 1_000_000


class FiguresError(NestError, ValueError):
    """A cluster or costs file cannot be used."""


@dataclass(frozen=True)
class Limits:
    low: float
    high: float
    whole: bool = False

    def admit(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.low <= value <= self.high and (not self.whole or value == int(value))

    def typed(self, value: Any) -> float:
        return int(value) if self.whole else float(value)

    def __str__(self) -> str:
        if self.whole:
            return f"a whole number from {self.low:,} to {self.high:,}"
        return f"a number from {self.low:g} to {self.high:g}"


@dataclass(frozen=True)
class OneOf:
    words: tuple[str, ...]

    def admit(self, value: object) -> bool:
        return value in self.words

    def typed(self, value: object) -> str:
        return str(value)

    def __str__(self) -> str:
        return " or ".join(map(json.dumps, self.words))


def read_figures(path: Path) -> str:
    with reporting_os_errors(f"cannot read {path}", FiguresError), path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FiguresError(f"{path} is over {MAX_BYTES:,} bytes, too long for a few numbers")
    # Keys are ASCII, so a byte of another encoding can only be in a comment or a wrong key.
    text = data.decode(json.detect_encoding(data), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def syntax_error(source: object, language: str, text: str, error: Exception) -> FiguresError:
    """Shows the line that the parser's message mentions, since that holds the key."""
    number = re.search(r"\bline (\d+)", str(error))
    lines = text.split("\n")[int(number[1]) - 1 :][:1] if number else []
    shown = "".join(f"\n  | {_shown(line)}" for line in lines if line.strip())
    return FiguresError(f"{source} is not {language}: {error}{shown}")


def checked_figures(
    stated: Mapping[str, object], limits: Mapping[str, Limits | OneOf], source: object
) -> dict[str, Any]:
    """The stated values. A number is an `int` where it must be whole, and otherwise a `float`."""
    figures: dict[str, Any] = {}
    for key, value in stated.items():
        if key not in limits:
            nearest = difflib.get_close_matches(key[:100].lower(), limits, n=1)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"use {', '.join(limits)}"
            raise FiguresError(f"{source}: unknown key `{_shown(key)}`\nhelp: {hint}")
        if not limits[key].admit(value):
            shown = _shown(json.dumps(value, default=str, ensure_ascii=False))
            raise FiguresError(f"{source}: `{key}` must be {limits[key]}, not {shown}")
        figures[key] = limits[key].typed(value)
    return figures


def _shown(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."
