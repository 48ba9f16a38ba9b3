"""Runs `nestc train --follow --incremental` beside `nestc serve --watch`, under load on loopback.

    python -m benchmarks.following

Every request asks for every id, so each response is checked against `predict` on rows that are
new, changed, evicted and back again. The status is 1 if a request fails or a response is wrong.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from nestc_runtime.checkpoints.reading import open_checkpoint
from tests.support.ranks import build
from tests.support.servers import Client, eventually, processes

PROGRAM = """\
pipeline following
input user  : id
input click : float
table users (rows = dynamic, dim = 64, evict_after = 4)
graph { logit = mlp(users[user], [8, 1]) }
loss   bce(logit, click)
output score = sigmoid(logit)
train { batch = 50; sparse = rowwise_adagrad(lr = 0.2); dense = adam(lr = 0.01) }
"""
TRAIN = "train following.nest --data logs --follow --incremental --checkpoint run --device cpu"
USERS = np.arange(-150, 150) << 40
ROWS_A_FILE, STEPS_A_FILE, CLIENTS = 100, 2, 4
PAUSE, TOLERANCE = 0.01, 1e-6  # a client's seconds between requests; the error allowed in a score


@dataclass
class Load:
    """What the clients got, and when each step was first named."""

    answers: list[tuple[int, np.ndarray]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    first_named: dict[int, float] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)

    def ask(self, client: Client) -> None:
        while not self.stop.wait(PAUSE):
            try:
                answer = client.infer({"user": USERS}, outputs=["score"])
            except Exception as error:
                self.failures.append(repr(error))
            else:
                self.first_named.setdefault(answer.parameters["step"], time.time())
                self.answers.append((answer.parameters["step"], answer.outputs["score"]))


def deliver(number: int) -> None:
    """Each file's users overlap the last one's, and come round again after they were evicted."""
    chance, users = random.Random(number), np.roll(USERS, -number * 50)[:ROWS_A_FILE]
    lines = ["user,click", *(f"{user},{chance.randrange(2)}" for user in users)]
    (draft := Path(f"logs/{number:04}.csv.tmp")).write_text("\n".join(lines))
    draft.rename(draft.with_suffix(""))


def await_save(step: int) -> float:
    """When the step's last file was written. It is copied, since the run removes old ones."""
    folder = Path(f"run/step-{step:09}")
    eventually(folder.exists, 40)
    shutil.copytree(folder, Path("kept", folder.name))
    return folder.stat().st_mtime


@contextlib.contextmanager
def training() -> Iterator[None]:
    command = [sys.executable, "-m", "nestc", *TRAIN.split()]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield
        finally:
            process.terminate()


def follow(files: int) -> tuple[Load, list[float]]:
    """Delivers each file once the last is served. Gives the seconds from each save until then."""
    load, delays, chance = Load(), [], random.Random(0)
    run = SimpleNamespace(file="following.nest", checkpoint="run")
    deliver(0)
    with training():
        await_save(STEPS_A_FILE)
        with processes(run, 1, "--watch") as [(_, server)], ThreadPoolExecutor(CLIENTS) as pool:
            try:
                for _ in range(CLIENTS):
                    pool.submit(load.ask, Client(server.url, "following"))
                for number in range(1, files):
                    time.sleep(chance.uniform(0.1, 0.6))  # at any point between the server's looks
                    deliver(number)
                    saved = await_save(step := (number + 1) * STEPS_A_FILE)
                    eventually(lambda step=step: step in load.first_named, 10)
                    delays.append(load.first_named[step] - saved)
            finally:
                load.stop.set()
    return load, delays


def check(load: Load) -> dict[str, float]:
    """Compares each response with `predict` by a new trainer that loads the step it names."""
    package, errors, evicted, increments, held = build(PROGRAM), [], 0, 0, set()
    for step in sorted(load.first_named):
        folder = Path(f"kept/step-{step:09}")
        with package.Trainer(device="cpu") as trainer:
            trainer.load(folder)
            (wanted,) = trainer.predict([{"user": torch.from_numpy(USERS)}])
            held_before, held = held, set(trainer.state_dict()["users.ids"].tolist())
        scores = np.stack([scores for named, scores in load.answers if named == step])
        errors += np.abs(scores - wanted["score"].numpy()).max(axis=(1, 2)).tolist()
        evicted += len(held_before - held)
        increments += bool(open_checkpoint(folder).manifest.base)
    assert evicted and increments
    return {
        "responses": len(errors),
        "wrong": sum(not error <= TOLERANCE for error in errors),
        "largest error": max(errors),
        "steps": len(load.first_named),
        "increments": increments,
        "evictions": evicted,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=16)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("following.nest").write_text(PROGRAM)
        Path("logs").mkdir()
        load, delays = follow(files)
        found = check(load)
    seconds = {"median": statistics.median(delays), "longest": max(delays)}
    print(json.dumps(found | {"failed": len(load.failures), "seconds until served": seconds}))
    sys.exit(load.failures[0] if load.failures else int(found["wrong"] > 0))
