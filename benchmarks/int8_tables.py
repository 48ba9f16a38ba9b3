"""What `nestc export --tables int8` costs examples/clicks.nest on KuaiRand.

`python -m benchmarks.int8_tables FOLDER`. Each seed trains one epoch in file order. Both exports of
its checkpoint then score the test file, as ONNX graphs under ONNX Runtime.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime
import pyarrow.parquet
from sklearn.metrics import roc_auc_score

PROGRAM = Path(__file__).parents[1] / "examples" / "clicks.nest"
TYPES = {"tensor(int64)": "int64", "tensor(float)": "float32"}


def nestc(command: str, *arguments: object) -> dict[str, object]:
    line = [sys.executable, "-m", "nestc", command, PROGRAM, *arguments, "--json"]
    report: dict[str, object] = json.loads(subprocess.check_output(list(map(str, line))))
    return report


def auc(graph: object, test: Path) -> float:
    session, rows = onnxruntime.InferenceSession(graph), pyarrow.parquet.read_table(test)
    batch = {x.name: rows[x.name].to_numpy().astype(TYPES[x.type]) for x in session.get_inputs()}
    return float(roc_auc_score(rows["is_click"], session.run(["click"], batch)[0][:, 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has clicks-train.csv and clicks-test.parquet")
    folder = parser.parse_args().folder
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            run = "--checkpoint", Path(scratch) / "run"
            nestc("train", *run, "--data", folder / "clicks-train.csv", "--seed", seed)
            for name, options in {"fp32": (), "int8": ("--tables", "int8")}.items():
                report = nestc("export", *run, "-o", scratch, "--format", "onnx", *options)
                found = auc(report["output"], folder / "clicks-test.parquet")
                print(
                    f"seed {seed}  {name}  AUC {found:.6f}  {report['bytes']:,} bytes", flush=True
                )


if __name__ == "__main__":
    main()
