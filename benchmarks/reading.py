"""How fast Criteo rows and small files are read, and whether memory grows with the file."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from nestc_codegen.lower import lower
from nestc_dsl import load
from nestc_runtime.spec import Input

PROGRAM = Path(__file__).parents[1] / "examples" / "criteo.nest"
MB = 10**6
RUNS = 3


def repeated(sample: bytes, size: int, path: Path) -> Path:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
        for _ in range(-(-size // len(sample))):
            file.write(sample)
    return path


def rows_a_second(path: Path, shuffle_seed: int | None = None) -> float:
    """For each second of processor time, over all of the process's threads."""
    from nestc_runtime.data.reader import FileData
    from nestc_runtime.data.shares import Share

    spec = lower(load(PROGRAM))
    data = FileData(path, spec.inputs, spec.inputs, Share(spec.batch, 0, 1), shuffle_seed)
    next(data.batches())  # compiles the kernels
    started = time.process_time()
    rows = sum(len(batch["label"]) for batch in data.batches())
    return rows / (time.process_time() - started)


def speed(sample: bytes, folder: Path) -> None:
    text = repeated(sample, 200 * MB, folder / "rows.tsv")
    packed = repeated(sample, 50 * MB, folder / "rows.tsv.gz")
    for name, path, seed in (("text", text, None), ("shuffled", text, 0), ("gzip", packed, None)):
        rate = median(rows_a_second(path, seed) for _ in range(RUNS))
        print(f"{name:8}  {rate:9,.0f} rows a second")


def memory(sample: bytes, folder: Path) -> None:
    for size in (200 * MB, 2000 * MB):
        path = repeated(sample, size, folder / "rows.tsv")
        command = ["nestc", "train", PROGRAM, "--data", path, "--set", "batch=4096", "--json"]
        with subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE) as job:
            assert job.stdout
            report = job.stdout.read()
            _, status, usage = os.wait4(job.pid, 0)  # its peak is that of its largest descendant
        if status:
            sys.exit("training failed")
        rows, peak = json.loads(report)["samples"], usage.ru_maxrss * 1024 / MB
        print(f"{size // MB:5} MB of text, {rows:9,} rows: a peak of {peak:.0f} MB")


def small_files(folder: Path) -> None:
    from nestc_runtime.data.reader import FileData
    from nestc_runtime.data.shares import Share

    inputs = Input("user", "id"), Input("item", "id"), Input("click", "float")
    rows = "".join(f"{row},{7 * row},{row % 2}\n" for row in range(200))
    for file in range(5000):
        (folder / f"{file}.csv").write_text(f"user,item,click\n{rows}")
    next(FileData(folder / "0.csv", inputs, inputs, Share(256)).batches())  # compiles the kernels
    for name, seed in (("in order", None), ("shuffled", 0)):
        started = time.process_time()
        next(FileData(folder, inputs, inputs, Share(256), seed).batches())
        print(f"5,000 files {name}: {time.process_time() - started:.1f} s to the first batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "small-files"])
    parser.add_argument("sample", type=Path, nargs="?", help="raw Criteo rows, perhaps in gzip")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nestc-") as folder:
        if arguments.what == "small-files":
            return small_files(Path(folder))
        if arguments.sample is None:
            parser.error(f"`{arguments.what}` needs a sample")
        sample = arguments.sample.read_bytes()
        sample = gzip.decompress(sample) if arguments.sample.suffix == ".gz" else sample
        return {"speed": speed, "memory": memory}[arguments.what](sample, Path(folder))


if __name__ == "__main__":
    main()
