"""What crosses ranks: metrics, predictions, the number of collectives, and a user's torchrun."""

import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import reference
from tests.support.ranks import build, gloo_groups, hostile, on_ranks, outcomes_on_ranks
from tests.support.reference import Reference, assert_same_state, global_batches, shares

BATCHES = global_batches(4)


@pytest.mark.parametrize("ranks", [1, 3])
def test_metrics_and_outputs_equal_plain_torch_s(ranks):
    given = shares(BATCHES, ranks, seed=1)

    def body(trainer):
        plain, mine = Reference(trainer.state_dict()), given[trainer.rank]
        unlabelled = [{name: b[name] for name in b if name != "label"} for b in mine]
        for found, batch in zip(trainer.predict(unlabelled), mine, strict=True):
            torch.testing.assert_close(found, plain.outputs(batch))
        metrics = trainer.evaluate(mine)
        assert metrics == pytest.approx(plain.metrics(BATCHES))
        assert all(map(math.isnan, trainer.evaluate([]).values()))
        assert trainer.steps == 0
        return metrics

    package = build(reference.program(), lookahead=2, micro_batches=3, cluster="keys")
    first, *others = on_ranks(package, ranks, body, device=hostile())
    assert all(metrics == first for metrics in others)


def calls_to_gloo(extra_tables, steps):
    """Rank 0's, by name, over one run."""
    tables = "".join(
        f"table extra{n} (rows = 50, dim = {4 + n % 2 * 2})\n"
        f"loss mse(extra{n}[user], 1)\nloss mse(sum(extra{n}[topics]), 1)\n"
        for n in range(extra_tables)
    )
    calls = Counter()

    class Counting(dist.ProcessGroupGloo):
        def __getattribute__(self, name):
            if name.lstrip("_").startswith(("all", "send", "recv", "reduce", "broadcast")):
                calls[name] += self.rank() == 0
            return super().__getattribute__(name)

    package = build(reference.program() + tables, micro_batches=2, shard="rows")
    given = shares(global_batches(steps, samples=64), 2)
    for outcome in outcomes_on_ranks(
        package, 2, lambda t: list(t.train(given[t.rank])), join=gloo_groups(2, Counting)
    ):
        outcome.result()
    return calls


def test_the_collectives_of_a_step_do_not_grow_with_the_tables():
    few, many = (calls_to_gloo(extra, 3) - calls_to_gloo(extra, 2) for extra in (0, 24))
    assert few == many
    assert few["allreduce"] == 1
    assert few.total() > 1


SCRIPT = """\
import sys, torch, torch.distributed as dist
import parity

with parity.Trainer(seed=3) as trainer:
    first = trainer.state_dict()
    for step in trainer.train(torch.load("shares.pt")[trainer.rank]):
        dist.barrier()
    torch.save((first, trainer.state_dict() | trainer.optimizer_state()), f"{trainer.rank}.pt")
assert not {"nestc", "nestc_dsl", "nestc_codegen", "lark", "jinja2"} & set(sys.modules)
"""


@pytest.mark.slow
def test_a_package_trains_under_the_user_s_own_torchrun_without_the_compiler():
    folder = Path(build(reference.program()).__file__).parents[1]
    (folder / "train.py").write_text(SCRIPT)
    torch.save(shares(BATCHES, 2), folder / "shares.pt")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *loopback, "train.py"], cwd=folder, check=True)
    for rank in range(2):
        first, state = torch.load(folder / f"{rank}.pt")
        assert_same_state(state, reference.after(first, BATCHES))
