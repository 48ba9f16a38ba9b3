"""HR and NDCG after a full run of each schedule, beside other seeds', as a Markdown table."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "examples" / "next_video.nest"
SCHEDULES = {
    "nested, as written": (),
    "unpipelined": ("lookahead=0", "micro_batches=1", "cluster=none"),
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
    metrics: dict[str, float] = json.loads(done.stdout)["metrics"]
    return metrics


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("eval")
    parser.add_argument("--program", default=PROGRAM)
    for name, default in (("epochs", 5), ("ranks", 2), ("seeds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    as_written = next(iter(SCHEDULES))
    runs = [(schedule, 0) for schedule in SCHEDULES]
    runs += [(as_written, seed) for seed in range(1, options.seeds)]
    for number, (schedule, seed) in enumerate(runs):
        metrics = metrics_of(options, SCHEDULES[schedule], seed)
        if number == 0:
            print_row("schedule", "seed", *metrics)
            print_row(*["---"] * (2 + len(metrics)))
        print_row(schedule, seed, *(f"{value:.5f}" for value in metrics.values()))


if __name__ == "__main__":
    main()
