"""A part's results: shown at once, and kept in a file that outlasts the part's process."""

import json
import math
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Finding = dict[str, Any]
"""`ok` is false in one that fails the run."""


def report(file: Path, finding: Finding) -> None:
    """The file is named after its part."""
    shown = (f"{k} {v:.4g}" if type(v) is float else f"{k} {v}" for k, v in finding.items())
    sys.stderr.write(f"{file.name}: {', '.join(shown)}\n")
    sys.stderr.flush()
    finite = {
        k: v if type(v) is not float or math.isfinite(v) else None for k, v in finding.items()
    }
    with file.open("a", encoding="utf-8") as lines:
        lines.write(json.dumps(finite) + "\n")


def read_findings(file: Path) -> list[Finding]:
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return list(map(json.loads, lines))


def attempt(case: Finding, results: Iterator[Finding]) -> Iterator[Finding]:
    """A case's results. An exception is shown and becomes one more, so that later cases run."""
    try:
        for result in results:
            yield case | result
    except Exception as error:
        traceback.print_exc()
        yield case | {"ok": False, "error": f"{type(error).__name__}: {error}"}
