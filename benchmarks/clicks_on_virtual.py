"""examples/clicks.nest on KuaiRand by two ranks, on the accelerator's code and on the CPU's.

`python -m benchmarks.clicks_on_virtual FOLDER`. Triton's interpreter is too slow for real data, so
the index kernels run as torch's operations, and the host's table kernels stand in for Triton's.
"""

import argparse
from pathlib import Path

from nestc import FileData, Share, Trainer
from tests.support.ranks import build, hostile, on_ranks

PROGRAM = Path(__file__).parents[1] / "examples" / "clicks.nest"
RANKS = 2


def auc(trainer: Trainer, folder: Path) -> float:
    inputs, share = trainer.spec.inputs, Share(trainer.spec.batch, trainer.rank, RANKS)
    train, test = (
        FileData(folder / name, declared=inputs, needed=inputs, share=share).batches(0, 0)
        for name in ("clicks-train.csv", "clicks-test.parquet")
    )
    for _ in trainer.train(train):
        pass
    return trainer.evaluate(test)["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has clicks-train.csv and clicks-test.parquet")
    folder, package = parser.parse_args().folder, build(PROGRAM.read_text())
    for name, device in {"cpu": lambda: "cpu", "virtual": hostile()}.items():
        found, _ = on_ranks(package, RANKS, lambda trainer: auc(trainer, folder), device=device)
        print(f"{name:8} AUC {found:.6f}", flush=True)


if __name__ == "__main__":
    main()
