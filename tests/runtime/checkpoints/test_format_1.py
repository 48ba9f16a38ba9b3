"""A checkpoint that two ranks saved in format 1, after four steps on generated data.

Never write `format_1/` again: it stands for what users have stored.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ranks import build, on_ranks
from tests.support.resumable import assert_same, everything

KEPT = Path(__file__).with_name("format_1")


@pytest.fixture
def package():
    return build((KEPT / "program.nest").read_text())


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_opens_whole(package, ranks):
    def load(trainer):
        return trainer.load(KEPT / "checkpoint"), everything(trainer)

    for position, state in on_ranks(package, ranks, load):
        assert position == {"batch": 4}
        assert_same(state, load_file(KEPT / "state.safetensors"))


def test_training_goes_on_with_the_same_hashes_masks_and_new_rows(package):
    kept = json.loads((KEPT / "next_steps.json").read_text())

    def tensors(name, column):
        return tuple(map(torch.tensor, column)) if name == "seen" else torch.tensor(column)

    batches = [{name: tensors(name, x) for name, x in batch.items()} for batch in kept["batches"]]
    with package.Trainer(device="cpu") as trainer:
        trainer.load(KEPT / "checkpoint")
        losses = [float(step.loss) for step in trainer.train(batches)]
    assert losses == pytest.approx(kept["losses"], abs=1e-4)
