"""`python -m benchmarks.host_cost`: the host's time, launches and waits in a steady step."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.host_cost.counting import count
from benchmarks.host_cost.rank import BATCHES, ROWS, multihot
from benchmarks.host_cost.timing import host_ms

SAMPLES, FEWER_SAMPLES = 8192, 1024


def measure(samples: int, steps: int, store: str = "auto", rows: int = ROWS) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        package = multihot(samples, store, Path(folder))
        counts = count(package, samples, rows)
        return {
            "samples": samples,
            "host_ms": round(host_ms(package, samples, rows, counts, steps), 2),
            "launches": counts.launches.total() / BATCHES,
            "waits": counts.waits / BATCHES,
            "longest_loop": counts.longest_loop,
            "launches_by_stage": {x: n / BATCHES for x, n in sorted(counts.launches.items())},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--steps", type=int, default=100, help="how many steps are timed")
    parser.add_argument("--host-tables", action="store_true", help="also with `store = memory`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    report = measure(SAMPLES, options.steps)
    report[f"host_ms_at_{FEWER_SAMPLES}"] = measure(FEWER_SAMPLES, options.steps)["host_ms"]
    if options.host_tables:
        report["host_tables"] = [
            {"samples": samples, "rows_in_use": rows, "host_ms": found["host_ms"]}
            for samples, rows in ((FEWER_SAMPLES, 1000), (SAMPLES, 1000), (SAMPLES, ROWS))
            for found in [measure(samples, options.steps, "memory", rows)]
        ]
    lines = (f"{key:20}{value}" for key, value in report.items())
    print(json.dumps(report) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
