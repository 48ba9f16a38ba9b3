"""nestc's step against TorchRec's, on two one-core ranks over a shaped link. See `make bench`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
TORCHREC_FORMS = {
    "sequence": ("stock", "unique"),
    "onehot": ("stock", "pipelined"),
    "multihot": ("stock", "pipelined"),
}
# Both systems keep the memory that they free, so neither is timed on page faults.
ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
}


def output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(
        command, cwd=HERE.parent, env=os.environ | ALLOCATOR, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def step_ms(link: str, command: Sequence[str]) -> float:
    lines = output_of([HERE / "two-hosts", link, *command]).splitlines()
    return json.loads(next(line for line in lines if line.startswith('{"step_ms"')))["step_ms"]


def compare(link: str, systems: Mapping[str, Sequence[str]], rounds: int) -> None:
    """The systems take turns, so that a slow minute slows both sides of a ratio."""
    results = []
    for _ in range(rounds):
        results.append({name: step_ms(link, command) for name, command in systems.items()})
        print("  " + ", ".join(f"{n} {ms:.1f}" for n, ms in results[-1].items()), file=sys.stderr)
    for name in systems:
        ms = median(result[name] for result in results)
        ratio = median(result[name] / result["nestc"] for result in results)
        print(f"  {name:<20}{ms:7.1f} ms   {ratio:.2f} times nestc's step", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchrec-python", required=True, help="a Python that has TorchRec")
    parser.add_argument("--workloads", nargs="+", choices=TORCHREC_FORMS, default=TORCHREC_FORMS)
    parser.add_argument(
        "--links", nargs="+", default=["1gbit", "100gbit"], help="each has a file in clusters/"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peer = [options.torchrec_python, "-m", "benchmarks.torchrec_rank"]
    with tempfile.TemporaryDirectory() as packages:
        for workload in options.workloads:
            program = HERE / "programs" / f"{workload}.nest"
            compiling = [sys.executable, "-m", "nestc", "compile", program, "-o", packages]
            systems = {"nestc": [sys.executable, "-m", "benchmarks.nestc_rank", workload, packages]}
            systems |= {f"TorchRec {f}": [*peer, workload, f] for f in TORCHREC_FORMS[workload]}
            for link in options.links:
                print(f"{workload} at {link}", flush=True)
                output_of([*compiling, "--cluster", HERE / "clusters" / f"{link}.toml"])
                compare(link, systems, options.rounds)


if __name__ == "__main__":
    main()
