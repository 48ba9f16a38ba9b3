"""The commands, for a program whose module mixes samples."""

import json
import sys
from pathlib import Path

import pytest

MODULE = """\
import torch

def make():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
"""


@pytest.mark.slow
def test_every_report_says_what_was_given_up(nestc_here, program, monkeypatch):
    Path("normed.py").write_text(MODULE)
    monkeypatch.delitem(sys.modules, "normed", raising=False)
    text = program.read_text().replace("linear(", 'module("normed:make", ')
    program.write_text(text.replace(", 1)", ", out = 1, exact = false, group = 4)"))
    said = "has `exact = false`, so results depend on the number of ranks"
    for command in "prove tiny.nest", "compile tiny.nest -o out", "train tiny.nest --set batch=8":
        assert said in nestc_here(command).out
        assert said in json.dumps(nestc_here(f"{command} --json").json["given_up"])
