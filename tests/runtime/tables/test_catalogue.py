"""examples/videos.nest, on a catalogue as people keep them."""

import csv
from pathlib import Path

import pytest

from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from tests.support.ranks import build, on_ranks
from tests.support.stored_tables import train

VIDEOS = Path(__file__).parents[3] / "examples" / "videos.nest"


@pytest.mark.slow
def test_the_example_learns_from_kuairand_and_has_a_row_for_each_id(public_data):
    path = public_data / "kuairand" / "videos.csv"

    def run(trainer):
        inputs, share = trainer.spec.inputs, Share(trainer.spec.batch, trainer.rank, 2)
        return train(trainer, FileData(path, inputs, inputs, share).batches()), trainer.state_dict()

    losses, state = on_ranks(build(VIDEOS.read_text()), 2, run)[0]
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert state["music.ids"].tolist() == sorted({int(row["music_id"]) for row in rows})
    assert state["authors.ids"].tolist() == sorted({int(row["author_id"]) for row in rows})
    assert max(losses[-5:]) < losses[0] / 10
