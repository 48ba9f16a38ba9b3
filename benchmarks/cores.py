"""One rank's step on several cores against its step on one: `python -m benchmarks.cores`.

It needs the cores to be idle. The schedule is the one that `nestc train` chooses for one CPU rank.
Other options, such as `--set lookahead=0`, go to `nestc compile`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.paired import ALLOCATOR

HERE = Path(__file__).resolve().parent


def output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(
        command, cwd=HERE.parent, env=os.environ | ALLOCATOR, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def step_ms(workload: str, packages: str, cores: list[int]) -> float:
    pinned = ["taskset", "-c", ",".join(map(str, cores)), "env", f"OMP_NUM_THREADS={len(cores)}"]
    rank = [sys.executable, "-m", "benchmarks.nestc_rank", workload, packages]
    return json.loads(output_of([*pinned, *rank]).splitlines()[-1])["step_ms"]


def main() -> None:
    programs = {path.stem: path for path in sorted((HERE / "programs").glob("*.nest"))}
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=programs, default="multihot")
    parser.add_argument("--cores", type=int, choices=range(2, len(available) + 1), default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options, others = parser.parse_known_args()
    ratios = []
    with tempfile.TemporaryDirectory() as packages:
        program = programs[options.workload]
        (alone := Path(packages, "alone.toml")).write_text('device = "cpu"\nworkers = 1\n')
        compiling = "compile", program, "-o", packages, "--cluster", alone, *others
        output_of([sys.executable, "-m", "nestc", *compiling])
        for _ in range(options.rounds):
            one, many = (
                step_ms(options.workload, packages, available[:n]) for n in (1, options.cores)
            )
            ratios.append(one / many)
            print(f"1 core: {one:.1f} ms, {options.cores} cores: {many:.1f} ms", flush=True)
    print(f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
