"""Tables with `rows = dynamic`."""

import functools
import random

import numpy as np
import pytest
import torch

from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import StateError, StorageError
from nestc_runtime.tables import dynamic
from nestc_runtime.tables.rows import empty_rows
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_state, shares, state_of
from tests.support.stored_tables import DIM, batch_of, rows_of, stored, train

KEYS = 40


def coming_and_going(steps=14):
    """Key k rests for k % 5 steps between uses, and only a window of the keys is in fashion."""
    draw = random.Random(0)
    awake = [
        [k for k in range(2 * step, 2 * step + 14) if (step + k // 5) % (k % 5 + 1) == 0]
        for step in range(steps)
    ]
    return [batch_of(*keys, draw.sample(keys, 2)) for keys in awake]


@functools.cache
def first_rows():
    with stored(f"rows = {KEYS}").Trainer(device="cpu") as trainer:
        return trainer.state_dict()["t.weight"]


def plain_loop(batches, evict_after, staleness=0, admit_after=1):
    """A dict of rows, from which each step deletes those that have been unused for too long."""
    rows, history, losses, counts = {}, [], [], {}

    def row(table, key, step):
        weight, squares, used = table.get(key, (None, None, None))
        if weight is None or step - used > evict_after:
            return first_rows()[key], torch.zeros(DIM)
        return weight, squares

    for step, batch in enumerate(batches):
        history.append(dict(rows))
        values, lengths = batch["keys"]
        seen = history[max(0, step - staleness)]
        # A read lacks the last steps' updates, but the first of those steps has renewed the row.
        later = [*history[max(0, step - staleness) + 1 :]]
        renewed = {
            k: x[2] for kept in reversed(later) for k, x in kept.items() if x[2] >= step - staleness
        }
        used = {
            k: row(seen, k, renewed.get(k, step))[0].clone().requires_grad_()
            for k in values.tolist()
        }
        sums = [sum(used[k] for k in ids.tolist()) for ids in values.split(lengths.tolist())]
        loss = torch.stack(sums).square().sum(1).square().mean()
        loss.backward()
        losses.append(loss.item())
        for key, read in used.items():
            count, last = counts.get(key, (0, step))
            counts[key] = count * (step - last <= evict_after) + 1, step
            if counts[key][0] < admit_after:
                continue
            weight, squares = row(rows, key, step)
            squares = squares + read.grad.square()
            rows[key] = weight - 0.1 * read.grad / (squares.sqrt() + 0.01), squares, step
        rows = {key: kept for key, kept in rows.items() if step - kept[2] < evict_after}
    weights, squares, _ = zip(*(rows[key] for key in sorted(rows)), strict=True)
    state = {"t.weight": torch.stack(weights), "t.weight.sum": torch.stack(squares)}
    return losses, state | {"t.ids": torch.tensor(sorted(rows))}


@pytest.mark.parametrize(
    ("evict_after", "lookahead", "ranks", "staleness", "store"),
    [
        (None, 1, 3, 0, "memory"),
        (None, 2, 1, 0, "disk"),
        (1, 0, 1, 0, "memory"),
        (1, 3, 2, 0, "memory"),
        (2, 1, 3, 0, "disk"),
        (2, 2, 2, 0, "memory"),
        (2, 4, 1, 0, "memory"),
        (3, 0, 2, 1, "memory"),
        (3, 3, 1, 1, "memory"),
        (2, 2, 2, 1, "memory"),
        (3, 3, 1, 2, "memory"),
    ],
)
def test_training_equals_a_plain_loop(evict_after, lookahead, ranks, staleness, store):
    table = f"rows = dynamic, evict_after = {evict_after or 'none'}, store = {store}"
    package = stored(table, lookahead=lookahead, staleness=staleness, micro_batches=2)
    batches = coming_and_going()
    losses, state = plain_loop(batches, evict_after or len(batches), staleness)

    def run(trainer):
        return train(trainer, shares(batches, ranks, seed=1)[trainer.rank]), state_of(trainer)

    for found in on_ranks(package, ranks, run, device=lambda: VirtualDevice(ranks, kernels="host")):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert_same_state(found[1], state)


@pytest.mark.slow
def test_evaluating_and_resuming_neither_age_a_row_nor_renew_it(tmp_path):
    package, batches = stored("rows = dynamic, evict_after = 2", lookahead=3), coming_and_going()
    everything = [batch_of(*range(KEYS)), *[batch_of(0)] * 2, batch_of(*range(KEYS))] * 2

    def begin(trainer):
        for step in trainer.train(shares(batches, 2)[trainer.rank]):
            state, predicted = trainer.state_dict(), list(trainer.predict(everything))
            expected = first_rows().index_put((state["t.ids"],), state["t.weight"])
            assert all(torch.equal(predicted[at]["pooled"], expected) for at in (0, 3, 4, 7))
            if step.index == 5:
                trainer.save(tmp_path / "saved")
        return state_of(trainer)

    def resume(trainer):
        train(trainer, everything * 2)
        trainer.load(tmp_path / "saved")
        train(trainer, shares(batches[6:], 3)[trainer.rank])
        return state_of(trainer)

    for found in on_ranks(package, 2, begin) + on_ranks(package, 3, resume, seed=7):
        assert_same_state(found, plain_loop(batches, 2)[1])


def test_any_64_bit_ids_are_distinct_and_the_same_on_any_ranks():
    ids = [5, 2**32 + 5, -1, 0, 2**63 - 1, -(2**63), 2**63 - 2]
    package = stored("rows = dynamic")

    def run(trainer):
        before = rows_of(trainer, *ids)
        train(trainer, [batch_of(*ids[1::2])] if trainer.rank == 0 else [])
        return before, rows_of(trainer, *ids), trainer.state_dict()["t.ids"].tolist()

    (before, after, held), *others = on_ranks(package, 1, run) + on_ranks(package, 3, run)
    assert len(before.unique(dim=0)) == len(ids)
    assert (before != after).any(1).tolist() == [False, True, False, True, False, True, False]
    assert held == sorted(ids[1::2])
    assert all(torch.equal(b, before) and torch.equal(a, after) for b, a, _ in others)


def test_only_a_finished_step_adds_a_key():
    with stored("rows = dynamic", lookahead=3).Trainer(device="cpu") as trainer:
        trainer.evaluate([batch_of(1, 2)])
        rows_of(trainer, 3)
        assert trainer.state_dict()["t.weight"].shape == (0, DIM)
        for _ in trainer.train([batch_of(key) for key in range(10, 20)]):
            break
        assert trainer.state_dict()["t.ids"].tolist() == [10]


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_it_grows_and_keeps_its_rows(store):
    with stored(f"rows = dynamic, store = {store}").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of(*range(8))])
        eight = rows_of(trainer, *range(8))
        train(trainer, [batch_of(8), *(batch_of(*range(2**n + 1, 2 << n)) for n in range(3, 13))])
        assert len(trainer.state_dict()["t.ids"]) == 2**13 - 9
        assert torch.equal(rows_of(trainer, *range(8)), eight)


def test_it_says_when_it_cannot_grow(monkeypatch):
    with stored("rows = dynamic").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of(*range(8))])
        monkeypatch.setattr(dynamic, "available_memory", lambda: 100)
        refusal = "`t` cannot grow beyond 8 rows .* needs 8.4 kB more memory, but 100 bytes is"
        with pytest.raises(StorageError, match=refusal):
            train(trainer, [batch_of(*range(8, 102))])


def test_the_room_of_evicted_rows_is_used_again():
    with stored("rows = dynamic, evict_after = 3").Trainer(device="cpu") as trainer:
        (group,), (kernels,) = trainer.spec.groups, trainer._model.package.host_kernels
    store, rows = dynamic.DynamicStore(group, kernels), empty_rows(group, 10)
    for step in range(200):
        store.write(np.arange(10) + 10 * step, rows, np.arange(10), step)
    assert sorted(store.ids(200)) == list(range(1970, 2000))
    assert store.capacity <= 50


def test_load_state_dict_replaces_the_keys_and_keeps_their_optimizer_state():
    weights = {"t.ids": torch.tensor([9, -4, 2]), "t.weight": torch.randn(3, DIM)}

    def run(trainer):
        train(trainer, [batch_of(1, 2)])
        squares = trainer.optimizer_state()["t.weight.sum"]
        trainer.load_state_dict(weights)
        return squares, state_of(trainer)

    squares, state = on_ranks(stored("rows = dynamic"), 2, run)[0]
    assert state["t.ids"].tolist() == [-4, 2, 9]
    assert torch.equal(state["t.weight"], weights["t.weight"][[1, 2, 0]])
    assert torch.equal(state["t.weight.sum"], squares[1] * torch.tensor([[0], [1], [0]]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (None, "give both `t.ids` and `t.weight`"),
        (torch.tensor([7, 7]), "holds the id 7 more than once"),
        (torch.tensor([1.0, 2.0]), "must be a tensor of integers"),
        (torch.tensor([1]), r"`t.weight` must have shape \[1, 4\], not \[2, 4\]"),
    ],
)
def test_wrong_ids_are_refused_and_change_nothing(ids, message):
    with stored("rows = dynamic").Trainer(device="cpu") as trainer:
        train(trainer, [batch_of(3)])
        with pytest.raises(StateError, match=message):
            given = {} if ids is None else {"t.ids": ids}
            trainer.load_state_dict({"t.weight": torch.ones(2, DIM)} | given)
        assert trainer.state_dict()["t.ids"].tolist() == [3]
