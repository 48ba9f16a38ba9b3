"""Real processes: srun's tasks, a rank that is stopped, and a fork in the middle of training."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import reference
from tests.support.ranks import build

pytestmark = pytest.mark.slow


def as_tasks_of_srun(arguments, tasks, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        step = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_STEP_NODELIST": "localhost"}
    step |= {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_NTASKS": str(tasks)}
    started = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | step | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)},
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
        for task in range(tasks)
    ]
    try:
        return [(each.communicate(timeout=200)[0], each.returncode) for each in started]
    finally:
        for each in started:
            each.kill()


def test_the_tasks_of_srun_train_one_model(program):
    line = "-m nestc train tiny.nest --json"
    (first, status), second = as_tasks_of_srun(line.split(), 2)
    assert (json.loads(first)["ranks"], status, second) == (2, 0, ("", 0))


GROUPS = """\
import torch, parity
from nestc_runtime.devices import VirtualDevice

with parity.Trainer(device=VirtualDevice(kernels="host")) as trainer:
    first = trainer.state_dict()
    list(trainer.train(torch.load("shares.pt")[trainer.rank]))
    torch.save((first, trainer.state_dict() | trainer.optimizer_state()), f"{trainer.rank}.pt")
    print(*trainer._model.network._subgroups)
"""


def test_groups_train_exactly_on_communicators_of_their_own():
    package = build(reference.program(), groups=2, shard="rows", early_rows="true")
    folder, batches = Path(package.__file__).parents[1], reference.global_batches(4)
    (folder / "groups.py").write_text(GROUPS)
    torch.save(reference.shares(batches, 4, seed=1), folder / "shares.pt")
    outcomes = as_tasks_of_srun(["groups.py"], 4, cwd=folder)
    assert outcomes[3] == ("range(2, 4) range(1, 4, 2)\n", 0)
    for rank in range(4):
        first, state = torch.load(folder / f"{rank}.pt")
        reference.assert_same_state(state, reference.after(first, batches))


FORKING = """\
import os, sys, torch
import parity
from nestc_runtime.errors import StepError

with parity.Trainer(device="cpu") as trainer:
    for step in trainer.train(torch.load("batches.pt")):
        if step.index == 1 and not (child := os.fork()):
            try:
                trainer.save("never")
            except StepError as error:
                print(error)
            sys.exit(3)
        elif step.index == 1:
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    print(trainer.steps, trainer.world_size)
"""


def test_a_forked_child_gets_an_error_and_exits_while_its_parent_trains_on():
    folder = Path(build(reference.program()).__file__).parents[1]
    (folder / "fork.py").write_text(FORKING)
    torch.save(reference.global_batches(4), folder / "batches.pt")
    expected = "this trainer cannot be used in a forked process\n3\n4 2\n"
    assert as_tasks_of_srun(["fork.py"], 2, cwd=folder) == [(expected, 0)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_rank_does_not_outlive_the_command(program, ending):
    command = psutil.Popen([sys.executable, "-m", "nestc", "train", "tiny.nest", "--ranks", "2"])
    ranks, deadline = [], time.monotonic() + 60
    try:
        while len(ranks) < 2 and time.monotonic() < deadline:
            ranks = [each for each in command.children() if "nestc_runtime.job" in each.cmdline()]
            time.sleep(0.02)
        ranks[1].suspend()
        command.send_signal(ending)
        command.wait(30)
        while any(map(is_alive, ranks)) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not any(map(is_alive, ranks))
    finally:
        for each in filter(is_alive, [command, *ranks]):
            each.kill()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
