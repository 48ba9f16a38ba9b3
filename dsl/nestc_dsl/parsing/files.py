"""Reads a program's text, however an editor saved it."""

import json
from pathlib import Path

from nestc_dsl import limits
from nestc_dsl.errors import ProgramError
from nestc_dsl.source import Source


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ProgramError(f"cannot read {path}: {reason}") from None
    _check_size(str(path), len(data))
    text = _decode(data)
    if "\0" in text:
        raise ProgramError(f"{path} is not a text file", help="a program is a `.nest` text file")
    return text


def source_of(name: str, text: str) -> Source:
    """The text with plain line ends, and without the marks that editors put around it."""
    _check_size(name, len(text))
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    return Source(name, text.replace("\r\n", "\n").replace("\r", "\n"))


def _check_size(name: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ProgramError(
            f"{name} is too large for a program: the limit is {limits.FILE_BYTES:,} bytes",
            help="a range such as `t{1..1000}` repeats a declaration",
        )


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # as data files are, whose text its strings name
