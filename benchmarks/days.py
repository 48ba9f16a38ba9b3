"""Trains on ten days of files as an operator would, and compares with one unbroken run.

    python -m benchmarks.days --kills 200

First each day has a command of its own, on 1 to 3 ranks, with retries and a rollback. Then
`--follow --incremental` is killed with SIGKILL at seeded moments, and started again each time.
The ranks are forked, as in `benchmarks.kills`.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks import kills
from benchmarks.kills import SEED, Kill, nestc, write_rows
from nestc_runtime.checkpoints.series import Series
from nestc_runtime.job import loop
from nestc_runtime.job.rank import Rank

PROGRAM = kills.PROGRAM.replace("rows = 300", "rows = 2000").replace("steps = 20", "steps = 40")
ROWS = [70, 33, 96, 5, 64, 100, 41, 77, 32, 90]  # by day, in batches of 32
STEPS = sum(-(-rows // 32) for rows in ROWS)
TRAIN = f"train kills.nest --data logs --shuffle --seed {SEED} --checkpoint run --json"
FOLLOW = f"{TRAIN} --follow --incremental --save-every 2 --keep 2"

State = dict[str, torch.Tensor]


def deliver(day: int, broken: bool = False) -> None:
    write_rows(draft := Path("logs/.draft"), ROWS[day] + 40 * broken, random.Random(day + broken))
    draft.rename(f"logs/day{day}.csv")


def start_afresh() -> None:
    for name in ("logs", "run"):
        shutil.rmtree(name, ignore_errors=True)
    Path("logs").mkdir()


def newest(reader: Rank) -> tuple[dict[str, int], State]:
    """The position, the weights and the optimizers' state of the last checkpoint."""
    with reader.trainer(SEED) as trainer:
        return trainer.load("run"), trainer.state_dict() | trainer.optimizer_state()


def finished(reader: Rank) -> State:
    position, state = newest(reader)
    assert (position["steps"], position["samples"]) == (STEPS, sum(ROWS)), position
    files = nestc("inspect run --json")["checkpoints"][-1]["files"]
    assert [Path(file).name for file in files] == [f"day{day}.csv" for day in range(len(ROWS))]
    return state


def unbroken(ranks: int, reader: Rank) -> State:
    start_afresh()
    for day in range(len(ROWS)):
        deliver(day)
    nestc(f"{TRAIN} --new-only --ranks {ranks}")
    return finished(reader)


def daily(chance: random.Random, most_ranks: int, reader: Rank) -> State:
    def train(options: str = "") -> None:
        ranks = chance.randint(1, most_ranks)
        report = nestc(f"{TRAIN} --new-only --incremental --keep 1 --ranks {ranks} {options}")
        assert "error" not in report, report

    start_afresh()
    for day in range(len(ROWS)):
        options = ""
        if day == 6:
            options = f"--resume-from {max(Series(Path('run')).checkpoints().values())}"
            deliver(day, broken=True)
            train()
        deliver(day)
        for _ in range(1 + (day % 3 == 0)):
            train(options)
    return finished(reader)


def when_idle(_seconds: float) -> None:
    """In place of a follower's sleep: the next file comes, or after the last a SIGTERM."""
    if os.environ.get("RANK", "0") == "0":
        if (day := len(list(Path("logs").glob("day*")))) < len(ROWS):
            deliver(day)
        else:
            os.kill(os.getpid(), signal.SIGTERM)


def followed(chance: random.Random, ranks: int, most: int, found: Counter, reader: Rank) -> State:
    """One run to the end of the files, killed as often as happens until there are `most` kills."""
    start_afresh()
    steps = 0
    with mock.patch.object(loop, "time", SimpleNamespace(**vars(time) | {"sleep": when_idle})):
        while True:
            kill = Kill.draw(chance, ranks, in_a_save=chance.random() < 0.6)
            kill = replace(kill, step=steps + kill.step // 4)
            report = nestc(f"{FOLLOW} --ranks {ranks}", kill if found["killed"] < most else None)
            if str(report["error"]).startswith("stopped by SIGTERM"):
                return finished(reader)
            assert f"rank {kill.rank} was killed by signal 9" in str(report["error"]), report
            found["killed"] += 1
            found["in a save"] += any(Path("run").glob("*.partial"))
            if Series(Path("run")).newest():
                steps = newest(reader)[0]["steps"]
                found["loaded"] += 1


def largest_difference(found: State, wanted: State) -> float:
    assert found.keys() == wanted.keys()
    return max(float((found[name] - wanted[name]).abs().max()) for name in wanted)


def study(most_kills: int, seed: int, most_ranks: int) -> dict[str, float]:
    chance, reader, found = random.Random(seed), kills.prepare(PROGRAM), Counter[str]()
    wanted = functools.cache(lambda ranks: unbroken(ranks, reader))
    difference = largest_difference(daily(chance, most_ranks, reader), wanted(1))
    while found["killed"] < most_kills:
        ranks = most_ranks - found["runs with the same bits"] % most_ranks
        state = followed(chance, ranks, most_kills, found, reader)
        assert largest_difference(state, wanted(ranks)) == 0
        found["runs with the same bits"] += 1
    return {"largest difference after ten days": difference, **found}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=3, help="the most that a run has")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        print(json.dumps(study(options.kills, options.seed, options.ranks)))
