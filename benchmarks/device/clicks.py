"""The main job on real data: examples/clicks.nest on KuaiRand, by two ranks, beside the CPU's."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.device.findings import Finding

PROGRAM = Path(__file__).parents[2] / "examples" / "clicks.nest"
TOLERANCE = 3e-4  # of AUC


def clicks(name: str, data: str) -> Iterator[Finding]:
    if not data:
        yield {"skipped": "give --kuairand FOLDER"}
        return
    files = ["--data", f"{data}/clicks-train.csv", "--eval", f"{data}/clicks-test.parquet"]
    command = [sys.executable, "-m", "nestc", "train", str(PROGRAM), *files, "--ranks", "2"]
    runs = {
        device: subprocess.Popen([*command, "--device", device, "--json"], stdout=subprocess.PIPE)
        for device in ("cpu", name)
    }
    expected = None
    for device, run in runs.items():
        result = json.loads(run.communicate()[0])
        if run.returncode:
            yield {"device": device, "ok": False, "error": result["error"]}
            continue
        auc = result["metrics"]["auc"]
        expected = auc if device == "cpu" else expected
        is_near = expected is not None and auc is not None and abs(auc - expected) <= TOLERANCE
        yield {"device": device, "steps": result["steps"], "auc": auc, "ok": is_near}
