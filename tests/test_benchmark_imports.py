"""Most benchmarks are too long to run here, but a name that they import may not go missing."""

import ast
import pkgutil
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
OURS = "benchmarks", "nestc", "tests"
NEED_TORCHREC = "benchmarks.torchrec_", "benchmarks.device.with_torchrec"


def imported_names(path):
    """Read from the text, since some benchmarks need TorchRec and some import in a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(OURS):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(BENCHMARKS.rglob("*.py")), ids=lambda x: x.relative_to(BENCHMARKS).as_posix()
)
def test_what_a_benchmark_imports_exists(path):
    for name in imported_names(path):
        if not name.startswith(NEED_TORCHREC):
            pkgutil.resolve_name(name)
