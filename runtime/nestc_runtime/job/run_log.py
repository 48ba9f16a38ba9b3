"""`--log FILE`: a line of JSON for each event of a run."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from nestc_runtime.errors import reporting_os_errors


class RunLog:
    """The file is opened for each line, so it may be rotated, and read while the run goes on."""

    def __init__(self, path: str | None) -> None:
        self._path = None if path is None else Path(path)

    def add(self, event: str, fields: Mapping[str, object]) -> None:
        if self._path is None:
            return
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        with reporting_os_errors(f"cannot write {self._path}"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:  # one write, so lines never mix
                file.write(f"{json_text({'event': event, 'time': now, **fields})}\n".encode())


def json_text(fields: Mapping[str, object]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None))
