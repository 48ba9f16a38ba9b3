"""The dense all-reduce starts during the last backward pass, and that changes no bit."""

import threading

import pytest
import torch

from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import NestError
from nestc_runtime.fused import tiles
from nestc_runtime.fused.lookups import Lookups
from nestc_runtime.training.stages import buckets
from tests.codegen.fusion.test_training import assert_as_unfused, train
from tests.support.ranks import build, on_ranks

TEXT = """
    pipeline wide
    input item : id
    input label : float
    table items (rows = 9, dim = 256)
    graph { logit = mlp(items[item], [256, 1]) }
    loss bce(logit, label)
    schedule { fuse = true, lookahead = 1, micro_batches = 1 }
"""
BATCH = {"item": torch.arange(4), "label": torch.ones(4)}


@pytest.mark.slow
def test_a_bucket_can_be_summed_before_the_pass_has_ended(monkeypatch):
    summed, in_time = threading.Event(), []
    start, reduce = Network.start_all_reduce, Lookups.reduce

    def noting(network, own, total):
        finish = start(network, own, total)
        if len(own) != 256 * 256:
            return finish
        finish()
        summed.set()
        return lambda: None

    def ending_the_pass(*arguments):
        in_time.append(summed.wait(timeout=30))
        reduce(*arguments)

    monkeypatch.setattr(Network, "start_all_reduce", noting)
    monkeypatch.setattr(Lookups, "reduce", ending_the_pass)
    on_ranks(build(TEXT), 2, lambda trainer: list(trainer.train([BATCH])))
    assert in_time == [True, True]


@pytest.mark.slow
def test_a_step_that_fails_after_its_bucket_has_left_changes_nothing():
    def body(trainer):
        before = trainer.state_dict()
        labels = torch.full((4,), 3e38 if trainer.rank else 1.0)
        with pytest.raises(NestError, match="step 0"):
            list(trainer.train([BATCH | {"label": labels}, BATCH]))
        torch.testing.assert_close(trainer.state_dict(), before, rtol=0, atol=0)
        return len(list(trainer.train([BATCH] * 2)))

    assert on_ranks(build(TEXT.replace("bce", "mse")), 2, body) == [2, 2]


@pytest.mark.slow
def test_starting_early_gives_the_bits_of_waiting(monkeypatch):
    """Some layers are shared, some are cut into tiles, and some ranks have no samples."""
    monkeypatch.setattr(buckets, "FEWEST_FLOATS", 1)
    monkeypatch.setattr(buckets, "_MOST_BUCKETS", 10**6)
    monkeypatch.setattr(tiles, "_TILE_FLOATS", 0)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 7)
    announced, announce = {}, buckets.Buckets.announce

    def checked(self, operation, weight):
        announced[weight] = self.progress is not None
        announce(self, operation, weight)

    monkeypatch.setattr(buckets.Buckets, "announce", checked)
    early = train(3, micro_batches=2)
    assert announced and all(announced.values())
    assert_as_unfused(early)
    monkeypatch.setattr(buckets, "_wait_for_last_pass", lambda plan: None)
    torch.testing.assert_close(train(3, micro_batches=2), early, rtol=0, atol=0)
