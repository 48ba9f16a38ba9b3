"""`admit_after`: an id gets its row in the nth training step that uses it."""

import pytest
import torch

from nestc_dsl import parse
from nestc_dsl.errors import ProgramError
from nestc_runtime.errors import StepError
from tests.runtime.tables.test_dynamic import coming_and_going, plain_loop
from tests.support.ranks import hostile, on_ranks
from tests.support.reference import assert_same_state, shares, state_of
from tests.support.stored_tables import batch_of, stored, train


@pytest.mark.parametrize(
    ("admit_after", "evict_after", "ranks", "settings"),
    [
        (2, 2, 2, {"lookahead": 3}),
        pytest.param(3, None, 1, {"lookahead": 0}, marks=pytest.mark.slow),
        pytest.param(2, 3, 2, {"early_rows": "true", "shard": "rows"}, marks=pytest.mark.slow),
        pytest.param(2, 2, 2, {"staleness": 1, "shard": "replicated"}, marks=pytest.mark.slow),
    ],
)
def test_training_equals_a_plain_loop(admit_after, evict_after, ranks, settings):
    table = f"rows = dynamic, admit_after = {admit_after}, evict_after = {evict_after or 'none'}"
    batches, staleness = coming_and_going(), settings.get("staleness", 0)
    losses, state = plain_loop(batches, evict_after or len(batches), staleness, admit_after)

    def run(trainer):
        return train(trainer, shares(batches, ranks, seed=1)[trainer.rank]), state_of(trainer)

    for found in on_ranks(stored(table, **settings), ranks, run, device=hostile(ranks)):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert_same_state(found[1], state)


@pytest.mark.slow
def test_the_counts_are_saved_in_increments_too_and_load_on_other_ranks(tmp_path):
    package = stored("rows = dynamic, admit_after = 3, evict_after = 4")
    batches = coming_and_going()

    def begin(trainer):
        for step in trainer.train(shares(batches[:7], 2)[trainer.rank]):
            if step.index == 3:
                trainer.save(tmp_path / "whole")
        trainer.save(tmp_path / "more", base=tmp_path / "whole")

    on_ranks(package, 2, begin)
    with package.Trainer(device="cpu") as trainer:
        train(trainer, batches[9:])  # whose counts must go
        trainer.load(tmp_path / "more")
        train(trainer, batches[7:])
        assert_same_state(state_of(trainer), plain_loop(batches, 4, admit_after=3)[1])


def test_only_steps_that_train_count_and_a_loaded_row_needs_no_count():
    with stored("rows = dynamic, admit_after = 2").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of([5, 5], 5)])
        trainer.evaluate([batch_of(5, 6)])
        with pytest.raises(StepError):
            train(trainer, [batch_of(5, 6) | {"label": torch.full((2,), 1e30)}])
        assert trainer.state_dict()["t.ids"].tolist() == []
        trainer.load_state_dict({"t.ids": torch.tensor([7]), "t.weight": torch.ones(1, 4)})
        train(trainer, [batch_of(5, 6, 7)])
        state = trainer.state_dict()
        assert state["t.ids"].tolist() == [5, 7]
        assert (state["t.weight"][1] < 1).all()


@pytest.mark.parametrize("table", ["rows = 9", "rows = dynamic, frozen"])
def test_it_is_for_a_dynamic_table_that_is_trained(table):
    with pytest.raises(ProgramError, match="`admit_after` is for"):
        parse(f"pipeline p; table t ({table}, dim = 2, admit_after = 2)")
