"""`--log FILE`: a line of JSON for each event of a run."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from nestc_runtime.errors import NestError


class RunLog:
    """The file is opened for each line, so it may be rotated, and read while the run goes on."""

    def __init__(self, path: str | None) -> None:
        self._path = None if path is None else Path(path)

    def add(self, event: str, fields: Mapping[str, object]) -> None:
        if self._path is None:
            return
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:  # one write, so lines never mix
                file.write(f"{json_text({'event': event, 'time': now, **fields})}\n".encode())
        except OSError as error:
            raise NestError(f"cannot write {self._path}: {error.strerror}") from error


def json_text(fields: Mapping[str, object]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(_finite(fields), allow_nan=False)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
