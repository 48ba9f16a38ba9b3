"""HR and NDCG after a full run of each schedule, over several seeds, as a Markdown table."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

PROGRAM = Path(__file__).parents[1] / "examples" / "next_video.nest"
SCHEDULES = {
    "unpipelined": ("lookahead=0", "micro_batches=1", "cluster=none"),
    "nested": (),
    "`staleness = 1`": ("staleness=1",),
}


def metrics_of(
    options: argparse.Namespace, settings: tuple[str, ...], seed: int
) -> dict[str, float]:
    command = [
        *(sys.executable, "-m", "nestc", "train", options.program, "--json", "--shuffle"),
        *(f"--{name}={getattr(options, name)}" for name in ("data", "eval", "epochs", "ranks")),
        f"--seed={seed}",
        *(f"--set={setting}" for setting in settings),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    metrics = json.loads(done.stdout)["metrics"]
    print(f"seed {seed}, {' '.join(settings) or 'as written'}: {metrics}", file=sys.stderr)
    return metrics


def cells(values: list[float], unpipelined: list[float]) -> str:
    gap = max(abs(a - b) for a, b in zip(values, unpipelined, strict=True))
    return f"{mean(values):.4f} | {min(values):.4f} to {max(values):.4f} | {gap:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("eval")
    parser.add_argument("--program", default=PROGRAM)
    for name, default in (("epochs", 5), ("ranks", 2), ("seeds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    runs = {
        schedule: [metrics_of(options, settings, seed) for seed in range(options.seeds)]
        for schedule, settings in SCHEDULES.items()
    }
    print("| metric | schedule | mean | range over seeds | largest gap to unpipelined, same seed |")
    print("|---|---|---|---|---|")
    for metric in runs["unpipelined"][0]:
        values = {schedule: [run[metric] for run in runs[schedule]] for schedule in runs}
        for schedule, own in values.items():
            print(f"| {metric} | {schedule} | {cells(own, values['unpipelined'])} |")


if __name__ == "__main__":
    main()
