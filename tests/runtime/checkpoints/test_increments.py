"""An increment holds only what has changed, and loads like any other checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.loading import load_for_inference
from nestc_runtime.checkpoints.reading import Checkpoint, open_checkpoint
from nestc_runtime.checkpoints.series import Series
from nestc_runtime.checkpoints.upkeep import prune, roll_back
from nestc_runtime.errors import NestWarning, StateError
from tests.support.ranks import build, hostile, on_ranks
from tests.support.resumable import assert_same, batches, everything, train

KEPT = Path(__file__).with_name("format_2")
PROGRAM = (KEPT / "program.nest").read_text()


@pytest.fixture(scope="module")
def package():
    return build(PROGRAM)


@pytest.fixture
def trainer(package):
    with package.Trainer(seed=3) as trainer:
        yield trainer


@pytest.fixture
def run(tmp_path):
    return Series(tmp_path / "run")


def save_each_step(trainer, run, first, stop):
    """Gives the state at each."""
    states = {}
    for step in range(first, stop):
        train(trainer, step, step + 1)
        trainer.save(run.name(step + 1), base=run.name(step) if step else None)
        states[step + 1] = everything(trainer)
    return states


def loaded(folder):
    return lambda trainer: (trainer.load(folder), everything(trainer))[1]


def test_an_increment_holds_exactly_the_rows_used_since_its_base(trainer, run):
    states = save_each_step(trainer, run, 0, 4)
    (batch,) = batches(trainer, 3, 4)
    (part,) = run.name(4).glob("parts-1/rank-*")
    ids = {name: sorted(x.tolist()) for name, x in load_file(part).items() if name.endswith("/ids")}
    assert ids == {
        "tables/users/ids": batch["user"].unique().tolist(),
        "tables/items/ids": batch["seen"][0].unique().tolist(),
    }
    assert set(states[1]["users.ids"].tolist()) - set(states[4]["users.ids"].tolist())
    for step, state in states.items():
        assert_same(loaded(run.name(step))(trainer), state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({"lookahead": 2, "micro_batches": 2}, hostile()),
        ({"store": "memory", "lookahead": 2}, hostile()),
        ({"shard": "replicated"}, lambda: "cpu"),
        ({"store": "disk", "groups": 2}, lambda: "cpu"),
    ],
    ids=["resident", "cached", "replicated", "disk"],
)
def test_a_chain_saved_in_mid_run_on_changing_ranks_loads_on_any(package, run, settings, device):
    def body(trainer):
        if first := run.newest():
            trainer.load(first)
        for step in trainer.train(batches(trainer, trainer.steps, trainer.steps + 4)):
            if step.index % 2:
                trainer.save(run.name(step.index + 1), base=run.folder if step.index > 1 else None)
        return everything(trainer)

    saver = build(PROGRAM, **settings)
    state = [on_ranks(saver, ranks, body, device=device)[0] for ranks in (2, 3)][-1]
    assert len(open_checkpoint(run.folder).chain()) == 4
    for ranks in (1, 3):
        assert_same(on_ranks(package, ranks, loaded(run.folder))[-1], state)


def test_any_recent_checkpoint_may_be_the_base_and_another_gives_a_whole_one(trainer, tmp_path):
    def saved(name, base):
        train(trainer, trainer.steps, trainer.steps + 1)
        trainer.save(tmp_path / name, base=base and tmp_path / base)
        return open_checkpoint(tmp_path / name).manifest.base is not None

    assert [saved("a", None), saved("best", None), saved("b", "a")] == [False, False, True]
    state = everything(trainer)
    assert_same(loaded(tmp_path / "b")(trainer), state)
    for name, base, cause in [
        ("c", "best", "has not lately saved or loaded it"),
        ("d", "absent", "there is no such folder"),
        ("d", "d", "the save replaces what it would add to"),
    ]:
        with pytest.warns(NestWarning, match=f"is saved whole, .*{cause}"):
            assert not saved(name, base)
    trainer.load_state_dict({"items.weight": torch.zeros(2000, 4)}, strict=False)
    with pytest.warns(NestWarning, match="or its rows were set"):
        assert not saved("e", "d")


def test_a_whole_one_follows_increments_that_outweigh_it_and_frees_them(run):
    with build(PROGRAM, ITEMS=100).Trainer() as trainer:
        save_each_step(trainer, run, 0, 7)
    manifests = [Checkpoint.at(folder).manifest for folder in run.step_folders()]
    second = next(place for place in range(1, 7) if manifests[place].base is None)
    sizes = [manifest.bytes for manifest in manifests]
    assert sum(sizes[1 : second - 1]) < sizes[0] <= sum(sizes[1:second])
    prune(run, keep=8 - second)
    assert len(run.step_folders()) == 7
    prune(run, keep=7 - second)
    assert list(run.step_folders().values()) == list(range(second + 1, 8))


def test_a_missing_replaced_or_damaged_link_is_refused_by_name(trainer, run, tmp_path):
    state = save_each_step(trainer, run, 0, 3)[3]
    part = "step-000000002/parts-1/rank-0-0.safetensors"
    for name, damage, message in [
        ("step-000000001", shutil.rmtree, "increment to .*step-000000001, which is missing"),
        ("step-000000002/checkpoint.json", Path.unlink, "step-000000002, which is damaged"),
        (part, Path.unlink, "adds to .*step-000000002, and there its part .* is missing"),
        (part, lambda p: p.write_bytes(p.read_bytes()[::-1]), "002, and there .* its checksum"),
        (
            "step-000000002/checkpoint.json",
            lambda path: shutil.copy(run.name(1) / path.name, path),
            "step-000000002, which has been replaced",
        ),
    ]:
        copy = shutil.copytree(run.folder, tmp_path / "copy")
        damage(copy / name)
        with pytest.raises(StateError, match=message):
            trainer.load(copy)
        assert_same(everything(trainer), state)
        shutil.rmtree(copy)


def test_abandoned_increments_still_load_though_their_steps_recur(trainer, run):
    states = [save_each_step(trainer, run, 0, 3)[3]]
    for _ in range(2):
        roll_back(run, None)
        roll_back(run, 1)
        trainer.load(run.folder)
        trainer.load_state_dict({"logit.bias": torch.tensor([len(states)])}, strict=False)
        states.append(save_each_step(trainer, run, 1, 3)[3])
    train(trainer, 3, 4)
    trainer.save(run.name(4))
    prune(run, keep=1)
    assert list(run.step_folders().values()) == [1, 4]
    for name, state in zip(["step-000000003", "step-000000003.2"], states, strict=False):
        assert_same(loaded(run.folder / "abandoned" / name)(trainer), state)


def test_a_server_reads_only_the_new_increments_and_drops_evicted_rows(
    package, trainer, run, monkeypatch
):
    save_each_step(trainer, run, 0, 4)
    with package.Trainer() as server:
        held, opened, read = load_for_inference(server.model, run.name(2)), set(), parts.read_part
        monkeypatch.setattr(parts, "read_part", lambda at, *a: opened.add(at.name) or read(at, *a))
        load_for_inference(server.model, run.folder, held)
        assert opened == {run.name(3).name, run.name(4).name}
        assert_same(server.state_dict(), trainer.state_dict())
        asked = batches(trainer, 0, 5)
        assert_same(list(server.predict(asked)), list(trainer.predict(asked)))


@pytest.mark.filterwarnings("error::nestc_runtime.errors.NestWarning")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_kept_checkpoint_of_format_2_opens_whole(package, ranks):
    """Never write `format_2/` again: it stands for what users have stored."""
    assert open_checkpoint(KEPT / "run").manifest.base is not None
    for state in on_ranks(package, ranks, loaded(KEPT / "run")):
        assert_same(state, load_file(KEPT / "state.safetensors"))
