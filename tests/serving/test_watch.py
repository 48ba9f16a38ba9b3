"""With `--watch`, every response comes from exactly one step, which it names."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nestc_runtime.serving import server
from tests.support import rankers
from tests.support.ranks import on_ranks
from tests.support.servers import Trained, eventually, served

REQUEST = rankers.sample(30)


class Run(Trained):
    def __init__(self, folder):
        super().__init__(rankers.program(), folder)
        self.scores = {0: self.predict(rankers.batch_of([REQUEST]))["click"][0]}

    def advance(self, base=None, seed=0):
        batch = rankers.batch_of([rankers.labelled(30, 5, seed), rankers.labelled(7, 2, seed)])
        (step,) = (each.index + 1 for each in self.trainer.train([batch]))
        self.scores[step] = self.predict(rankers.batch_of([REQUEST]))["click"][0]
        folder = self.checkpoint / f"step-{step:09}"
        self.trainer.save(draft := folder.with_suffix(".partial"), base=base)
        return draft.rename(folder)

    def check(self, answer):
        step = answer.parameters["step"]
        np.testing.assert_allclose(answer.outputs["click"], self.scores[step], rtol=0, atol=1e-5)
        return step


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "WATCH_SECONDS", 0.01)
    return Run(tmp_path)


@pytest.mark.slow
def test_whole_checkpoints_and_increments_are_taken_up_under_load(run):
    with served(run, watch=True, admit_all=True) as client, ThreadPoolExecutor() as pool:

        def ask_until_step_3():
            steps = [0]
            while steps[-1] < 3 and len(steps) < 1000:
                client.signal(REQUEST, "ann")
                steps.append(run.check(client.infer(REQUEST, "ann")))
            return steps

        asking, runners, base = pool.submit(ask_until_step_3), [client.scheduler.runner], None
        for step in (1, 2, 3):
            base = run.advance(base)
            eventually(lambda step=step: run.check(client.infer(REQUEST, "bob")) == step)
            runners.append(client.scheduler.runner)
    assert asking.result() == sorted(asking.result())
    assert runners[0] is not runners[1] is runners[3]  # an increment is applied in place
    assert (run.scores[3] - run.scores[2]).abs().max() > 1e-3


def test_a_rollback_is_followed_though_its_step_number_recurs(run):
    first = run.advance()
    with served(run, watch=True) as client:
        before = client.infer(REQUEST, "ann")
        shutil.rmtree(first)
        run.trainer.load(run.checkpoint)
        run.advance(seed=1)

        def is_new():
            answer = client.infer(REQUEST, "ann")
            differs = not np.allclose(answer.outputs["click"], before.outputs["click"], atol=1e-4)
            return differs and run.check(answer) == 1

        eventually(is_new)


def test_a_damaged_checkpoint_is_reported_and_the_old_weights_stay(run, caplog):
    whole = run.advance()
    damaged = run.advance(whole).rename(run.checkpoint / "step-000000002.partial")
    part = max(damaged.rglob("*.safetensors"))
    part.write_bytes(part.read_bytes()[:-1])
    with served(run, watch=True) as client:
        damaged.rename(damaged.with_suffix(""))
        eventually(lambda: "staying at step 1" in caplog.text)
        assert run.check(client.infer(REQUEST, "ann")) == 1
        run.advance()
        eventually(lambda: run.check(client.infer(REQUEST, "ann")) == 3)


@pytest.mark.slow
def test_a_checkpoint_of_several_ranks_is_served_by_one(run):
    def body(trainer):
        list(trainer.train([rankers.batch_of([rankers.labelled(9, 3, trainer.rank)])]))
        trainer.save(run.checkpoint)
        return next(iter(trainer.predict([rankers.batch_of([REQUEST])])))["click"][0]

    run.scores[1] = on_ranks(run.package, 3, body, seed=5)[0]
    with served(run) as client:
        assert run.check(client.infer(REQUEST, "ann")) == 1
