"""Kills `nestc train` with SIGKILL at seeded moments, and checks that each run resumes exactly.

    python -m benchmarks.kills --runs 60

The command is the real one, but its ranks are forked from this process, which spares each the
seconds of importing torch.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from nestc.cli import app, launch
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.progress import EpochProgress
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.running import run
from nestc_runtime.job.tasks import Job, Training
from nestc_runtime.training.trainer import Step
from tests.support.forks import ForkedRank

PROGRAM = """\
pipeline kills
input user  : id
input seen  : ids(max = 4)
input click : float
table users (rows = dynamic, dim = 8, evict_after = 4)
table items (rows = 300, dim = 8, optimizer = adam(lr = 0.01))
graph {
  hidden = dropout(tanh(linear(concat(users[user], sum(items[seen])), 16)), 0.2)
  logit  = linear(hidden, 1)
}
loss bce(logit, click)
train { batch = 32; dense = adam(lr = 0.01); lr_schedule = cosine(steps = 20, warmup = 5) }
schedule { lookahead = 2; micro_batches = 2 }
"""
ROWS, STEPS, SEED = 300, 20, 5
COMMAND = f"train kills.nest --data rows.csv --epochs 2 --shuffle --seed {SEED} --json"
SAVING = "--checkpoint run --save-every 3 --keep 2"
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
TOLERANCE = 1e-5  # between numbers of ranks, which add in different orders


@dataclass(frozen=True)
class Kill:
    """At a rank's nth operation on the checkpoints' files, or else some time after a step."""

    rank: int
    operation: int | None = None
    step: int = 0
    seconds: float = 0.0

    @classmethod
    def draw(cls, chance: random.Random, ranks: int, in_a_save: bool) -> "Kill":
        rank = chance.choice([0, chance.randrange(ranks)])
        if in_a_save:  # rank 0 also commits, renames and removes
            return cls(rank, operation=chance.randrange(3, 100 if rank == 0 else 14))
        return cls(rank, step=chance.randrange(STEPS - 4), seconds=chance.uniform(0, 0.005))

    def arm(self, rank: int) -> None:
        if rank != self.rank:
            return
        operations, advance = itertools.count(), EpochProgress.advance

        def die() -> None:
            os.kill(os.getpid(), signal.SIGKILL)

        def on_event(event: str, arguments: tuple[object, ...]) -> None:
            ours = event in FILE_EVENTS and str(arguments[0]).startswith("run")
            if ours and next(operations) == self.operation:
                die()

        def on_step(progress: EpochProgress, step: Step) -> None:
            advance(progress, step)
            if step.index == self.step:
                threading.Timer(self.seconds, die).start()

        if self.operation is None:
            EpochProgress.advance = on_step
        else:
            sys.addaudithook(on_event)


def nestc(line: str, kill: Kill | None = None) -> dict[str, object]:
    with (
        mock.patch.object(
            launch, "_start", lambda *job: ForkedRank(*job, kill and kill.arm, "fork")
        ),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        app.run(line.split())
    return json.loads(out.getvalue())


def finish(ranks: int, reader: Rank) -> dict[str, torch.Tensor]:
    """Trains to the end, and gives the weights and the optimizers' state."""
    report = nestc(f"{COMMAND} {SAVING} --ranks {ranks}")
    assert (report.get("steps"), report.get("samples")) == (STEPS, 2 * ROWS), report
    assert not any(Path("run").glob("*.partial"))
    with reader.trainer(SEED) as trainer:
        trainer.load("run")
        state = trainer.state_dict() | trainer.optimizer_state()
    shutil.rmtree("run")
    return state


def write_rows(path: Path, rows: int, chance: random.Random) -> None:
    lines = ["user,seen,click"]
    for _ in range(rows):
        seen = " ".join(str(chance.randrange(300)) for _ in range(chance.randrange(6)))
        lines.append(f"{chance.randrange(-60, 60) << 40},{seen},{chance.randrange(2)}")
    path.write_text("\n".join(lines))


def prepare(program: str = PROGRAM) -> Rank:
    """Writes the program and its data, and loads the kernels that the forks will share."""
    write_rows(Path("rows.csv"), ROWS, random.Random(0))
    Path("kills.nest").write_text(program)
    nestc("compile kills.nest -o . --json")
    job = Job("kills", Training(["rows.csv"], shuffle=True, checkpoints="warm"), device="cpu")
    with contextlib.redirect_stderr(io.StringIO()):
        run(job, Network())
    return Rank(job, Network())


def study(runs: int, seed: int, most_ranks: int) -> dict[str, float]:
    chance, reader = random.Random(seed), prepare()
    unbroken = functools.cache(lambda ranks: finish(ranks, reader))
    found = dict.fromkeys(["killed", "in a save", "same bits", "other ranks", "largest error"], 0)
    while found["killed"] < runs:
        ranks = most_ranks - found["killed"] % most_ranks
        resumed = ranks if chance.random() < 0.6 else chance.randint(1, most_ranks)
        wanted, kill = unbroken(ranks), Kill.draw(chance, ranks, found["killed"] % 5 in (0, 2, 3))
        report = nestc(f"{COMMAND} {SAVING} --ranks {ranks}", kill)
        if "error" not in report:  # it ended before its time came
            shutil.rmtree("run")
            continue
        assert str(report["error"]).startswith(f"rank {kill.rank} was killed by signal 9"), report
        found["killed"] += 1
        found["in a save"] += any(Path("run").glob("*.partial"))
        state, tolerance = finish(resumed, reader), 0 if resumed == ranks else TOLERANCE
        torch.testing.assert_close(
            state, wanted, rtol=0, atol=tolerance, msg=f"{kill}: {{}}".format
        )
        found["same bits" if resumed == ranks else "other ranks"] += 1
        errors = (float((state[name] - wanted[name]).abs().max()) for name in wanted)
        found["largest error"] = max(found["largest error"], *errors)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=3, help="the most that a run has")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        print(json.dumps(study(options.runs, options.seed, options.ranks)))
