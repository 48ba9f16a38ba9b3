"""Tables that start from a file, and frozen ones."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nestc_dsl import parse
from nestc_runtime.errors import StateError
from nestc_runtime.tables import rows
from tests.support import reference
from tests.support.ranks import build, on_ranks
from tests.support.stored_tables import DIM, PROGRAM, batch_of, rows_of, stored, train

WEIGHTS = torch.arange(11.0 * DIM).view(11, DIM) / 8


def npy(array):
    def write(path):
        with path.open("wb") as file:
            np.save(file, array)

    return write


def tensors(**named):
    return lambda path: save_file({k.replace("_", "."): v.clone() for k, v in named.items()}, path)


def cut(write):
    def write_less(path):
        write(path)
        path.write_bytes(path.read_bytes()[:-5])

    return write_less


class FrozenItems(reference.Reference):
    def _clip(self):
        self.model.items.weight.grad *= 0
        super()._clip()


def test_a_preloaded_frozen_table_stays_the_same_to_the_bit(tmp_path):
    """And its gradients are not part of the norm that clips the others'."""
    items = torch.randn(reference.ROWS["items"], 6, generator=torch.Generator().manual_seed(0))
    items[:, 0] = -0.0
    np.save(tmp_path / "items.npy", items)
    text = reference.program("adagrad", clip_norm=0.2).replace(
        "6, init = normal(std = 0.5)", f"6, init = '{tmp_path}/items.npy', frozen"
    )
    batches = reference.global_batches(5)

    def run(trainer):
        first = trainer.state_dict()
        train(trainer, reference.shares(batches, 2)[trainer.rank])
        return first, reference.state_of(trainer)

    first, last = on_ranks(build(text), 2, run)[0]
    assert torch.equal(last["items.weight"].view(torch.int32), items.view(torch.int32))
    loop = FrozenItems(first, "adagrad", clip_norm=0.2)
    loop.train(batches)
    expected = {name: value for name, value in loop.state().items() if name != "items.weight.sum"}
    assert min(loop.norms) > 0.2
    reference.assert_same_state(last, expected)


def test_a_frozen_dynamic_table_keeps_the_ids_of_its_file(tmp_path):
    ids = torch.arange(11) * 2**40 - 3
    tensors(t_weight=WEIGHTS, t_ids=ids)(tmp_path / "rows")

    def run(trainer):
        train(trainer, [batch_of(-3, 77)])
        return trainer.state_dict(), rows_of(trainer, 77)

    state, other = on_ranks(stored("rows = dynamic, frozen", f"'{tmp_path}/rows'"), 2, run)[0]
    assert torch.equal(state["t.ids"], ids) and torch.equal(state["t.weight"], WEIGHTS)
    assert 0 < other.abs().max() < 0.1


@pytest.mark.parametrize(
    ("write", "options", "store"),
    [
        (npy(WEIGHTS.numpy()), "", "disk"),
        (npy(np.asfortranarray(WEIGHTS.numpy().astype(">f8"))), "", "memory"),
        (tensors(anything=WEIGHTS.bfloat16()), "", "memory"),
        (tensors(t_weight=WEIGHTS, u_weight=-WEIGHTS), "", "memory"),
        (tensors(t_weight=-WEIGHTS, mine=WEIGHTS.half()), ", tensor = 'mine'", "memory"),
    ],
)
def test_a_file_is_read_in_pieces(write, options, store, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "FLOATS_AT_ONCE", 3 * 2 * DIM)
    write(tmp_path / "rows")
    package = stored(f"rows = 11, store = {store}", f"file('{tmp_path}/rows'{options})")
    state = on_ranks(package, 3, reference.state_of)[0]
    assert torch.equal(state["t.weight"], WEIGHTS) and not state["t.weight.sum"].any()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "neither a .npy file nor a whole safetensors file"),
        (lambda path: torch.save(WEIGHTS, path), "help: save the weights with"),
        (cut(tensors(a=WEIGHTS)), "nor a whole safetensors file"),
        (cut(npy(WEIGHTS.numpy())), "not a whole .npy file"),
        (npy(np.array([{}])), "not a whole .npy file of numbers"),
        (npy(WEIGHTS.T.numpy()), r"needs the shape \[11, 4\], but the file has \[4, 11\]"),
        (npy(WEIGHTS.int().numpy()), "holds int32, not floats"),
        (tensors(a=WEIGHTS.int()), "holds torch.int32, not floats"),
        (tensors(a=1 / (WEIGHTS - 1)), "row 2 is not finite"),
        (tensors(a=WEIGHTS, b=WEIGHTS), "no tensor `t.weight`\n.* it has `a`, `b`"),
        (tensors(t_weight=WEIGHTS, t_ids=torch.arange(11)), "for a table with `rows = dynamic`"),
    ],
)
def test_a_wrong_file_is_refused(write, message, tmp_path):
    write(tmp_path / "rows")
    with pytest.raises(StateError, match=f"(?s)`t` cannot start from {tmp_path}/rows: .*{message}"):
        stored("rows = 11", f"'{tmp_path}/rows'").Trainer(device="cpu")


def test_a_relative_path_is_beside_the_program_if_the_file_is(tmp_path):
    def path():
        text = PROGRAM.format(table="11, 4, 'rows.npy'")
        return parse(text, str(tmp_path / "model.nest")).tables[0].init.options["path"]

    assert path() == "rows.npy"
    (tmp_path / "rows.npy").touch()
    assert path() == str(tmp_path / "rows.npy")
