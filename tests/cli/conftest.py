import json
import sys
from dataclasses import dataclass

import pytest

from nestc.cli import app

PROGRAM = """\
pipeline tiny
const DIM = 4
input user  : id
input seen  : ids(max = 3)
input click : float
table users (rows = 20, dim = DIM)
graph {
  logit = linear(concat(users[user], sum(users[seen])), 1)
}
loss   bce(logit, click)
metric auc = auc(logit, click)
output click = sigmoid(logit)
train {
  batch  = 64
  sparse = adagrad(lr = 0.1)
  dense  = adam(lr = 0.02)
}
schedule { lookahead = 1 }  # or on a CPU no command's test would run a pipeline
"""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """Each test runs in a folder that holds tiny.nest."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "tiny.nest"
    path.write_text(PROGRAM)
    return path


@pytest.fixture
def unscheduled(program):
    """Takes the `schedule` block out of tiny.nest, and gives the text that is left."""
    program.write_text(text := PROGRAM.partition("schedule {")[0])
    return text


@pytest.fixture
def nestc(capfd):
    """Runs a command line in this process; the ranks of `train` are processes of their own."""

    def run(line):
        result = Result(app.run(line.split()), *capfd.readouterr())
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def nestc_here(nestc, monkeypatch):
    """The same, but the one rank runs in this process too, which spares it seconds of imports."""
    from tests.support.commands import run_ranks_here

    def run_here(line):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", list(sys.path))
            run_ranks_here(patch)
            return nestc(line)

    return run_here
