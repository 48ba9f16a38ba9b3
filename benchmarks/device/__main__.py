"""Runs each part in a process of its own, so that a crash or a hang costs only that part.

Results go to standard error as they come, and to standard output as one JSON object at the end.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks import device
from benchmarks.device.findings import Finding, read_findings, report

ROOT = Path(__file__).parents[2]
# Each round's parts, and the seconds that they have. Parts that are not timed run side by side,
# and fill the kernel caches for the rest. A round also gets what the earlier ones left over.
ROUNDS = (
    (("machine",), 25),
    (("parity", "attention", "clicks"), 135),
    (("kernels",), 50),
    (("multihot",), 90),
    (("hstu",), 100),
    (("onehot",), 60),
)
PARTS = [part for parts, _ in ROUNDS for part in parts]
KILL_SECONDS = 2  # after a part should have printed where it is stuck, and ended itself


def run_round(
    parts: Sequence[str], seconds: float, options: argparse.Namespace, folder: Path
) -> dict[str, list[Finding]]:
    sources = [str(ROOT / name) for name in ("", "dsl", "codegen", "runtime")]
    path = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    deadline, started = time.monotonic() + seconds, {}
    try:
        for part in parts:
            given = [part, options.device, folder / part, seconds, options.kuairand or ""]
            started[part] = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.device.part", *map(str, given)],
                env=os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder)},
                stdout=sys.stderr,
                start_new_session=True,  # so that what it starts ends with it
            )
        for part, process in started.items():
            try:
                status = process.wait(max(deadline + KILL_SECONDS - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                status = -signal.SIGKILL
            if status:
                late = time.monotonic() >= deadline
                cause = f"not done within {seconds:.0f} s" if late else f"exit status {status}"
                report(folder / part, {"ok": False, "error": cause})
    finally:
        for process in started.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return {part: read_findings(folder / part) for part in parts}


def run(options: argparse.Namespace) -> dict[str, list[Finding]]:
    findings: dict[str, list[Finding]] = {}
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="nestc-device-", ignore_cleanup_errors=True) as folder:
        for parts, seconds in ROUNDS:
            deadline += seconds * options.patience
            if chosen := [part for part in parts if part in ("machine", *options.parts)]:
                findings |= run_round(chosen, deadline - time.monotonic(), options, Path(folder))
            if any("unusable" in each for each in findings["machine"]):
                break
    return findings


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=device.__doc__)
    parser.add_argument("--device", default="auto", help="cuda, npu or virtual")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="only these")
    parser.add_argument(
        "--kuairand", type=Path, help="the folder of clicks-train.csv and clicks-test.parquet"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    findings = run(parser.parse_args(arguments))
    failed = [part for part, found in findings.items() if not all(x.get("ok", True) for x in found)]
    print(f"FAILED: {', '.join(failed)}" if failed else "no part failed", file=sys.stderr)
    print(json.dumps(findings))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
