"""A checkpoint knows the program that saved it, and a trainer is never an earlier build's."""

import importlib
import logging
import sys

import pytest

from nestc.compiler import compile_program
from nestc.record import record_of
from nestc_dsl import parse
from nestc_runtime.errors import NestWarning
from tests.support.ranks import build
from tests.support.resumable import PROGRAM

SEQUENCES = (
    PROGRAM.replace("const DIM", "const HEADS = 1\nconst DIM")
    .replace("sum(users[seen])", "sum(states)")
    .replace("graph {", "graph {\n  states = hstu(users[seen], heads = HEADS)")
)
LOSS = "loss   bce(logit, click)"


def difference(old, new, text=SEQUENCES):
    assert old in text
    return record_of(parse(text.replace(old, new))).first_difference(record_of(parse(text)))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("HEADS = 1", "HEADS = 4", "`states` was `hstu(users[seen], longest = 3)`, and is now `h"),
        ("users[user], sum(states)", "sum(states), users[user]", "`x` was `concat(users[user], s"),
        ("relu(", "tanh(", "`hidden` was `dropout(relu(linear(x, n = 6)), p = 0.25)`, and is now"),
        ("max = 3", "max = 2", "the input `seen` was `ids(max = 3)`, and is now `ids(max = 2)`"),
        ("sigmoid(logit)", "logit", "the output `click` was `sigmoid(logit)`, and is now `logit`"),
        (LOSS, "loss mse(logit, click)", "the loss was `bce(logit, click)`, and is now `mse("),
        (LOSS, f"loss mse(x, 0)\n{LOSS}", "the loss `mse(x, full_like(x, value = 0.0))` is new"),
    ],
)
def test_the_first_statement_that_differs_is_named(old, new, words):
    assert difference(old, new).startswith(words)


PRODUCTION = """\
pipeline production
input a : id
input f : float
table crossed (rows = 100, dim = 4)
graph {
  c = crossed[hash_cross(a, bucketize(f, [1, 2]), n = 50)]
  h = linear(c, 1)
  i = linear(c * 2, 1)
  g = linear(c * 3, 1, like = h)
}
loss mse(h + i + g, 0, mask = f)
"""


@pytest.mark.parametrize(
    ("old", "new", "statement"),
    [
        ("n = 50", "n = 60", "`c`"),
        ("[1, 2]", "[1, 3]", "`c`"),
        ("like = h", "like = i", "`g`"),
        (", like = h", "", "`g`"),
        ("mask", "sample_weight", "the loss"),
    ],
)
def test_made_ids_shared_layers_and_keywords_count(old, new, statement):
    assert difference(old, new, PRODUCTION).startswith(f"{statement} was ")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("graph {", "# a comment\ngraph {\n  unused = price * 2"),
        ("HIDDEN", "WIDTH"),
        (", heads = HEADS", ""),
        ("  logit  = linear(hidden, 1)", "  renamed = hidden\n  logit = linear(renamed, 1)"),
        ("output click", "output state = hidden\noutput click"),
        ("output click = sigmoid(logit)", ""),
        ("auc(logit, click)", "logloss(logit, click)"),
        ("lr = 0.1", "lr = 0.2"),
    ],
)
def test_a_program_that_computes_the_same_has_no_difference(old, new):
    assert difference(old, new) is None


def test_loading_warns_of_a_statement_and_notes_a_setting(tmp_path, caplog):
    text = PROGRAM.replace("0.25", "P").replace("const DIM", "const P = 0.25\nconst DIM")
    with build(text, P=0.5).Trainer() as trainer:
        trainer.save(tmp_path)
    caplog.set_level(logging.INFO, "nestc")
    wanted = r"computes something else: `hidden` was .*; it was saved with --set P=0.5"
    with build(text, batch=24).Trainer() as trainer, pytest.warns(NestWarning, match=wanted):
        trainer.load(tmp_path)
    assert caplog.messages == [f"since {tmp_path} was saved: batch was 12, and is now 24"]


@pytest.mark.parametrize("reloads", [True, False])
def test_a_package_that_is_compiled_again_trains_the_new_model(tmp_path, monkeypatch, reloads):
    name = f"recompiled_{reloads}"
    text = f"pipeline {name}\nconst N = 3\ninput x : float\n"
    text += "graph { y = linear(x, N) }\nloss mse(y, 0)"
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    for width in (3, 5):
        compile_program(parse(text, overrides={"N": width})).write(tmp_path)
        package = importlib.import_module(name)
        if reloads:
            importlib.reload(package)
        with package.Trainer() as trainer:
            assert len(trainer.state_dict()["y.bias"]) == width
