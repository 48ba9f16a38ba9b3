"""nestc's step against TorchRec's and an earlier release's, on two one-core ranks.

    python -m benchmarks.speed --torchrec-python PYTHON --release-python PYTHON

Each system has its own pair of hosts and its own shaped link. Its ranks start once, and sleep while
the others take their turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.paired import ALLOCATOR, ratios, with_range
from benchmarks.timing import TURNS

HERE = Path(__file__).resolve().parent
TORCHREC_FORMS = {
    "sequence": ("stock", "unique"),
    "onehot": ("stock", "pipelined"),
    "multihot": ("stock", "pipelined"),
}
FORMS = "stock", "unique", "pipelined"
LINKS = sorted(path.stem for path in HERE.glob("clusters/*.toml"))


class System:
    """Ranks that make one timed run whenever they are told to."""

    def __init__(self, command: Sequence[str | Path], ranks: int) -> None:
        self._count = ranks
        theirs, self._turns = os.pipe()
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._ranks = subprocess.Popen(
            command,
            cwd=HERE.parent,
            env=os.environ | ALLOCATOR | {TURNS: str(theirs)},
            pass_fds=[theirs],
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        os.close(theirs)

    def wait_until_ready(self) -> None:
        self._answer("ready")

    def step_ms(self) -> float:
        os.write(self._turns, b"." * self._count)  # a byte for each rank
        return float(self._answer("step_ms"))

    def close(self) -> None:
        os.close(self._turns)
        self._ranks.communicate()
        self._errors.close()

    def _answer(self, key: str) -> Any:
        for line in self._ranks.stdout or ():
            if line.startswith(f'{{"{key}"'):
                return json.loads(line)[key]
        self._errors.seek(0)
        sys.exit(f"{self._ranks.args} failed:\n{self._errors.read()}")


def nestc_command(python: str, workload: str, folder: Path, *options: str | Path) -> list[str]:
    """Compiles in `folder`, so that the Python finds its own nestc and not this checkout's."""
    folder.mkdir()
    program = HERE / "programs" / f"{workload}.nest"
    compiling = [python, "-m", "nestc", "compile", program, "-o", ".", *options]
    printed = subprocess.run(compiling, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    print(f"  {folder.name}: {', '.join(printed.stdout.splitlines()[1].strip().split(', ')[:4])}")
    return [python, "-m", "benchmarks.nestc_rank", workload, str(folder)]


def compare(commands: Mapping[str, Sequence[str | Path]], ranks: int, rounds: int) -> None:
    """Gives each system's time, and its ratio to the first's."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        systems = {n: stack.enter_context(closing(System(x, ranks))) for n, x in commands.items()}
        for system in systems.values():
            system.wait_until_ready()
        for number in range(1, rounds + 1):
            for name, system in systems.items():
                times[name].append(system.step_ms())
            shown = ", ".join(f"{name} {ms[-1]:.1f}" for name, ms in times.items())
            print(f"  round {number}: {shown}", flush=True)
    first = next(iter(times))
    for name, ms in times.items():
        slower = f"   {with_range(ratios(ms, times[first]))} times that of {first}" * (
            name != first
        )
        print(f"  {name:<20}{median(ms):7.1f} ms{slower}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchrec-python", type=os.path.abspath, help="one that has TorchRec")
    parser.add_argument("--release-python", type=os.path.abspath, help="one with an earlier nestc")
    parser.add_argument("--workloads", nargs="+", choices=TORCHREC_FORMS, default=TORCHREC_FORMS)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["1gbit", "100gbit"])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="of TorchRec")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for workload in options.workloads:
        forms = [form for form in TORCHREC_FORMS[workload] if form in options.forms]
        for link in options.links:
            print(f"{workload} at {link}", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                cluster = "--cluster", HERE / "clusters" / f"{link}.toml"
                own = nestc_command(sys.executable, workload, Path(scratch, "nestc"), *cluster)
                commands = {"nestc": own}
                if python := options.release_python:
                    commands["release"] = nestc_command(python, workload, Path(scratch, "release"))
                if python := options.torchrec_python:
                    peer = [python, "-m", "benchmarks.torchrec_rank", workload]
                    commands |= {f"TorchRec {form}": [*peer, form] for form in forms}
                hosts = HERE / "two-hosts", link
                compare({name: [*hosts, *x] for name, x in commands.items()}, 2, options.rounds)


if __name__ == "__main__":
    main()
