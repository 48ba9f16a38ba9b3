"""Races two savers, and a saver with a reader, on one folder, and checks that it loads every time.

    python -m benchmarks.races --runs 200

The racers are real processes, forked from this one. Every weight of a saved model is the number of
its save, so a mix of two checkpoints would show.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from nestc_runtime.checkpoints.series import Series
from nestc_runtime.checkpoints.upkeep import prune
from nestc_runtime.errors import StateError
from nestc_runtime.training.trainer import Trainer
from tests.support.ranks import build

PROGRAM = """\
pipeline races
input user  : id
input click : float
table users (rows = 5000, dim = 16)
graph { logit = linear(users[user], 1) }
loss bce(logit, click)
"""
SPREAD_SECONDS = 0.012  # the racers start within this of each other
RUN = Path("run")


_package = functools.cache(build)


@functools.cache
def _trainer() -> Trainer:
    """Each process has its own."""
    return _package(PROGRAM).Trainer(device="cpu")


def save(number: int) -> str:
    try:
        _numbered(number).save(RUN, position=number)
    except StateError as error:
        assert "is saving there" in str(error), error
        return "refused"
    return "saved"


def save_and_prune(number: int) -> str:
    """As `nestc train --keep 1` does, twice in a row."""
    series = Series(RUN)
    with series.writing():
        for each in (number, number + 1):
            _numbered(each).save(series.name(each), position=each)
            prune(series, keep=1)
    return "saved"


def load(_: int) -> str:
    number = _trainer().load(RUN)
    assert all((weight == number).all() for weight in _trainer().state_dict().values())
    return "loaded"


def _numbered(number: int) -> Trainer:
    trainer = _trainer()
    trainer.load_state_dict({k: x.fill_(number) for k, x in trainer.state_dict().items()})
    return trainer


def _at(moment: float, racer: Callable[[int], str], number: int) -> str:
    time.sleep(max(moment - time.monotonic(), 0))
    return racer(number)


RACES = {
    "two savers": (save, save),
    "a saver and a reader": (save, load),
    "a pruning run and a reader": (save_and_prune, load),
}


def study(runs: int, seed: int) -> dict[str, Counter[str]]:
    chance, found = random.Random(seed), {name: Counter[str]() for name in RACES}
    _trainer()  # so that the forks find its kernels compiled
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), _trainer.cache_clear) as pool:
        for name, racers in RACES.items():
            racers[0](0)
            for run in range(1, runs + 1):
                start = time.monotonic() + SPREAD_SECONDS
                outcomes = [
                    pool.submit(_at, start + chance.uniform(0, SPREAD_SECONDS), racer, 4 * run + n)
                    for n, racer in enumerate(racers)
                ]
                found[name].update(outcome.result() for outcome in outcomes)
                found[name][f"{load(0)} afterwards"] += 1
            shutil.rmtree(RUN)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        print(json.dumps(study(options.runs, options.seed)))
