"""How long compiling and proving take, as whole processes: python benchmarks/compile_speed.py"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nestc_dsl import limits

CRITEO = str(Path(__file__).parents[1] / "examples" / "criteo.nest")
RUNS = 3
THOUSAND_TABLES = """\
pipeline wide
input c{1..1000} : id
input label : float
table t{1..1000} (rows = 100_000, dim = 16)
graph { logit = mlp(concat(t{1..1000}[c{1..1000}]), [256, 1]) }
loss bce(logit, label)
"""


def settings(**values: int) -> list[str]:
    return [f"--set={key}={value}" for key, value in values.items()]


CASES = {
    "compile criteo.nest": ["compile", CRITEO, "-o", "."],
    "prove lookahead 4, 32 micro-batches": [
        *("prove", CRITEO),
        *settings(lookahead=4, micro_batches=32),
    ],
    "compile 1,000 tables": ["compile", "wide.nest", "-o", "."],
    "compile at every limit, with clip_norm": [
        *("compile", CRITEO, "-o", "."),
        *settings(lookahead=limits.LOOKAHEAD, staleness=limits.STALENESS),
        *settings(micro_batches=limits.MICRO_BATCHES, clip_norm=1),
    ],
}


def seconds(arguments: list[str], folder: str) -> tuple[float, float]:
    """On the clock, and of CPU."""

    def now() -> tuple[float, float]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), used.ru_utime + used.ru_stime

    start = now()
    command = [sys.executable, "-m", "nestc", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    end = now()
    return end[0] - start[0], end[1] - start[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "wide.nest").write_text(THOUSAND_TABLES)
        for name, arguments in CASES.items():
            runs = [seconds(arguments, folder) for _ in range(RUNS)]
            clock, cpu = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:<40}{clock:6.2f} s{cpu:6.2f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
