"""One rank's step on one core against its step on several: `python -m benchmarks.cores`.

It needs the cores to be idle. The schedule is the one that `nestc train` chooses for one CPU rank.
Other options, such as `--set lookahead=1`, go to `nestc compile`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import TORCHREC_FORMS, compare, nestc_command


def on_cores(cores: list[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), "env", f"OMP_NUM_THREADS={len(cores)}"]


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=TORCHREC_FORMS, default="multihot")
    parser.add_argument("--cores", type=int, choices=range(2, len(available) + 1), default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (alone := Path(scratch, "alone.toml")).write_text('device = "cpu"\nworkers = 1\n')
        folder, compiling = Path(scratch, "nestc"), ("--cluster", alone, *others)
        rank = nestc_command(sys.executable, options.workload, folder, *compiling)
        counts = {f"{options.cores} cores": options.cores, "1 core": 1}
        commands = {name: [*on_cores(available[:n]), *rank] for name, n in counts.items()}
        compare(commands, ranks=1, rounds=options.rounds)


if __name__ == "__main__":
    main()
